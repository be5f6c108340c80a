//! A mutating admission webhook for the new pods of one namespace, in the test's own process. Local driver only.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use stowage::https::{self, Identity};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::{Object, Value, collection, connection, create, eventually, json, manifest_of, request};

/// The tests run in the API server's network namespace.
const ADDRESS: &str = "127.0.0.1";
const CONNECTIONS: usize = 64;

/// The API server calls it until it is dropped.
pub struct Webhook {
    namespace: String,
    handler: Arc<Handler>,
    configuration: Object,
    server: JoinHandle<Infallible>,
}

impl Webhook {
    /// Returns once the API server calls it, so the namespace must exist.
    ///
    /// `mutate` gets each pod that is created there, in a dry run too, and may change its `metadata` and `spec`. If it
    /// panics, the pod is refused.
    #[track_caller]
    pub fn start(namespace: &str, mutate: impl Fn(&mut Value) + Send + Sync + 'static) -> Self {
        let name = format!("webhook-{}", fastrand::u32(..));
        let handler = Arc::new(Handler { mutate: Box::new(mutate), probe: name.clone(), was_probed: false.into() });
        let key = rcgen::generate_simple_self_signed([ADDRESS.to_owned()]).unwrap();
        let identity = Identity { certificate: key.cert.pem(), key: key.signing_key.serialize_pem() };

        let (runtime, _) = connection();
        let listener = runtime.block_on(TcpListener::bind((ADDRESS, 0))).unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        let acceptor = identity.acceptor().unwrap();
        let server = runtime.spawn(https::serve(listener, acceptor, router(handler.clone()), CONNECTIONS));

        let configuration = create(configuration(&name, namespace, &url, &identity.certificate));
        let webhook = Self { namespace: namespace.to_owned(), handler, configuration, server };
        eventually("the API server to call the webhook", || webhook.is_called());
        webhook
    }

    /// Tries a pod in a dry run. A refusal does not matter, since pods are validated after they are mutated.
    fn is_called(&self) -> bool {
        let spec = json!({"containers": [{"name": "main", "image": "probe"}]});
        let pod = manifest_of("v1", "Pod", &self.namespace, &self.handler.probe, spec);
        let path = format!("{}?dryRun=All", collection("v1", "Pod", &self.namespace));
        let _ = request("POST", &path, "application/json", &pod);
        self.handler.was_probed.swap(false, Ordering::SeqCst)
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        self.configuration.delete("Background");
        // The API server would refuse the namespace's pods if the server stopped before the deletion took effect.
        if !std::thread::panicking() {
            eventually("the API server to forget the webhook", || !self.is_called());
        }
        self.server.abort();
    }
}

struct Handler {
    mutate: Box<dyn Fn(&mut Value) + Send + Sync>,
    /// The name of the pod that shows whether the webhook is called. `mutate` never sees it.
    probe: String,
    was_probed: AtomicBool,
}

impl Handler {
    fn answer(&self, review: &str) -> String {
        let mut request = serde_json::from_str::<Value>(review).unwrap()["request"].take();
        let mut pod = request["object"].take();
        if pod["metadata"]["name"] == self.probe {
            self.was_probed.store(true, Ordering::SeqCst);
        } else {
            (self.mutate)(&mut pod);
        }
        let replace = |part: &str| json!({"op": "replace", "path": format!("/{part}"), "value": pod[part]});
        let patch = BASE64_STANDARD.encode(json!([replace("metadata"), replace("spec")]).to_string());
        let response = json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}).to_string()
    }
}

fn router(handler: Arc<Handler>) -> Router {
    Router::new().fallback(move |review: String| async move {
        // A test's closure may block, and this runtime's one thread also carries every test's requests.
        let answer = tokio::task::spawn_blocking(move || handler.answer(&review)).await.unwrap();
        ([(http::header::CONTENT_TYPE, "application/json")], answer)
    })
}

fn configuration(name: &str, namespace: &str, url: &str, certificate: &str) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": [{
            "name": format!("{name}.example.com"),
            "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(certificate)},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
        }],
    })
}
