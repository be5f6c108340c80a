//! HTTPS between Stowage's own pods. Each side trusts one self-signed certificate, and a connection carries one request.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::rustls::client::WantsClientCert;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::api::text;

/// The name in every certificate. Pods are reached by address, and told apart by their keys.
const NAME: &str = "stowage";
/// For a handshake, and again for a request's head.
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);
/// Bounds what each connection holds in memory.
const BUFFER_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 128 << 10;

/// Why a key cannot be used, or a request got no response.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A private key with its self-signed certificate, both in PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Identity {
    /// The certificate has no useful dates, so a node's wrong clock does not matter.
    pub fn generate() -> Result<Self, Error> {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut params = rcgen::CertificateParams::new([NAME.to_owned()])?;
        params.distinguished_name.push(rcgen::DnType::CommonName, NAME);
        params.serial_number = Some(1.into());
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// A bearer token that only those who have the private key know.
    pub fn token(&self) -> String {
        text::digest(&["token", &self.key], 64)
    }

    /// Accepts any client.
    pub fn acceptor(&self) -> Result<TlsAcceptor, Error> {
        let config = server()?.with_no_client_auth().with_single_cert(self.chain()?, self.private()?)?;
        Ok(Arc::new(config).into())
    }

    /// Accepts only clients that have this same key.
    pub fn mutual_acceptor(&self) -> Result<TlsAcceptor, Error> {
        let verifier = WebPkiClientVerifier::builder_with_provider(roots(&self.certificate)?, provider()).build()?;
        let builder = server()?.with_client_cert_verifier(verifier);
        Ok(Arc::new(builder.with_single_cert(self.chain()?, self.private()?)?).into())
    }

    /// Connects only to servers that have this same key.
    pub fn mutual_connector(&self) -> Result<TlsConnector, Error> {
        let builder = client(&self.certificate)?;
        Ok(Arc::new(builder.with_client_auth_cert(self.chain()?, self.private()?)?).into())
    }

    fn chain(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        Ok(vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?])
    }

    fn private(&self) -> Result<PrivateKeyDer<'static>, Error> {
        Ok(PrivateKeyDer::from_pem_slice(self.key.as_bytes())?)
    }
}

/// What is stored to check an [`Identity::token`] against.
pub fn token_hash(token: &str) -> String {
    text::digest(&[token], 32)
}

/// Connects only to the server that has this certificate's key.
pub fn connector(certificate: &str) -> Result<TlsConnector, Error> {
    Ok(Arc::new(client(certificate)?.with_no_client_auth()).into())
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but kube's client brings it in already")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn server() -> Result<ConfigBuilder<ServerConfig, WantsVerifier>, Error> {
    Ok(ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?)
}

fn client(trusted: &str) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    Ok(builder.with_root_certificates(roots(trusted)?))
}

fn roots(certificate: &str) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(certificate.as_bytes())?)?;
    Ok(Arc::new(roots))
}

/// Serves up to `connections` clients at once. Further ones wait in the kernel's queue.
pub async fn serve(listener: TcpListener, acceptor: TlsAcceptor, router: Router, connections: usize) -> Infallible {
    let permits = Arc::new(Semaphore::new(connections));
    loop {
        let permit = permits.clone().acquire_owned().await;
        let Ok((stream, _)) = listener.accept().await else {
            // The process may be out of file descriptors.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (acceptor, service) = (acceptor.clone(), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let _permit = permit;
            stream.set_nodelay(true)?;
            let stream = timeout(GREETING_TIMEOUT, acceptor.accept(stream)).await??;
            hyper::server::conn::http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(GREETING_TIMEOUT)
                .keep_alive(false)
                .max_buf_size(BUFFER_BYTES)
                .serve_connection(TokioIo::new(stream), service)
                .await?;
            Ok::<_, Error>(())
        });
    }
}

/// Returns when the response's head is in, or fails after `limit`. Dropping the body closes the connection.
pub async fn send(
    connector: &TlsConnector,
    address: SocketAddr,
    request: http::request::Builder,
    body: Bytes,
    limit: Duration,
) -> Result<Response<Incoming>, Error> {
    let request: Request<_> = request.header(http::header::HOST, NAME).body(Full::new(body))?;
    let exchange = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        // rustls asks for 4 KiB at a time, which would be a system call each.
        let stream = BufReader::with_capacity(READ_BYTES, stream);
        let stream = connector.connect(ServerName::try_from(NAME)?, stream).await?;
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await?)
    };
    timeout(limit, exchange).await.map_err(|_| format!("no answer within {} s", limit.as_secs()))?
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn is_served(acceptor: TlsAcceptor, connector: TlsConnector) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, acceptor, Router::new().fallback(async || "hello"), 1));
        send(&connector, address, Request::get("/"), Bytes::new(), Duration::from_secs(60)).await.is_ok()
    }

    #[tokio::test]
    async fn each_side_accepts_only_the_key_that_it_was_given() {
        let (own, other) = (Identity::generate().unwrap(), Identity::generate().unwrap());
        let trusting = || connector(&own.certificate).unwrap();
        let with_other_key =
            client(&own.certificate).unwrap().with_client_auth_cert(other.chain().unwrap(), other.private().unwrap());

        assert!(is_served(own.mutual_acceptor().unwrap(), own.mutual_connector().unwrap()).await);
        assert!(!is_served(own.mutual_acceptor().unwrap(), trusting()).await);
        assert!(!is_served(own.mutual_acceptor().unwrap(), Arc::new(with_other_key.unwrap()).into()).await);
        assert!(is_served(own.acceptor().unwrap(), trusting()).await);
        assert!(!is_served(other.acceptor().unwrap(), trusting()).await);
    }
}
