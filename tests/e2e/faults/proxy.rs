//! Runs a manager outside the cluster, under the chart's RBAC, behind a proxy that makes things go wrong.

use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// The write lands, and the manager is killed before it hears so.
    CrashAfter(usize),
    CrashAfterEach,
    /// From this seed: lost replies, 429, 500, expired watches, and one write that hangs.
    Flaky(u64),
}

struct Proxy {
    client: kube::Client,
    arguments: Vec<String>,
    folder: tempfile::TempDir,
    state: Mutex<Run>,
}

struct Run {
    manager: Option<Child>,
    fault: Fault,
    random: fastrand::Rng,
    writes: usize,
    injected: usize,
    has_hung: bool,
}

pub struct Harness {
    proxy: Arc<Proxy>,
    server: tokio::task::JoinHandle<()>,
    _stopped: Undo,
}

impl Harness {
    pub fn start() -> Self {
        let arguments =
            manager_pods()[0]["spec"]["containers"][0]["args"].items().iter().map(|it| it.text().to_owned()).collect();
        let (_stopped, (runtime, client)) = (stop_manager(), connection());
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let config = json!({
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
            "users": [{"name": "proxy", "user": {}}],
        });
        std::fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let run = Run {
            manager: None,
            fault: Fault::None,
            random: fastrand::Rng::with_seed(0),
            writes: 0,
            injected: 0,
            has_hung: false,
        };
        let proxy = Arc::new(Proxy { client, arguments, folder, state: Mutex::new(run) });
        let router = axum::Router::new().fallback(forward).with_state(proxy.clone());
        let server = runtime.spawn(async move { axum::serve(listener, router).await.unwrap() });
        proxy.restart(&mut proxy.state.lock().unwrap());
        Self { proxy, server, _stopped }
    }

    /// Returns what `scenario` did, how many writes landed meanwhile, and how many faults were injected.
    pub fn with<T>(&self, fault: Fault, scenario: impl FnOnce() -> T) -> (T, usize, usize) {
        {
            let mut run = self.proxy.state.lock().unwrap();
            (run.fault, run.writes, run.injected, run.has_hung) = (fault, 0, 0, false);
            if let Fault::Flaky(seed) = fault {
                run.random.seed(seed);
                // Watches are hit only as they start.
                self.proxy.restart(&mut run);
            }
        }
        let outcome = scenario();
        let mut run = self.proxy.state.lock().unwrap();
        run.fault = Fault::None;
        (outcome, run.writes, run.injected)
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        self.server.abort();
        let mut run = self.proxy.state.lock().unwrap();
        run.fault = Fault::None;
        run.kill();
    }
}

impl Run {
    fn kill(&mut self) {
        if let Some(mut manager) = self.manager.take() {
            manager.kill().unwrap();
            manager.wait().unwrap();
        }
    }
}

impl Proxy {
    fn restart(&self, run: &mut Run) {
        run.kill();
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(format!("{}/log/proxied-manager.log", env("CLUSTER_DIR")))
            .unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_stowage"));
        command.args(["manager", "--leader-elect=false", "--listen=127.0.0.1:0"]).args(&self.arguments);
        run.manager = Some(command.env("KUBECONFIG", self.folder.path().join("config")).stdout(log).spawn().unwrap());
    }
}

enum Fate {
    Pass,
    Refuse(u16),
    Expire,
    LoseReply,
    Hang,
}

impl Run {
    fn fate(&mut self, is_write: bool, is_watch: bool) -> Fate {
        let fate = match self.random.u8(..20) {
            _ if !matches!(self.fault, Fault::Flaky(_)) => return Fate::Pass,
            _ if is_write && self.writes >= 5 && !std::mem::replace(&mut self.has_hung, true) => Fate::Hang,
            0..4 if is_watch => Fate::Expire,
            0 => Fate::Refuse(429),
            1 => Fate::Refuse(500),
            2..5 if is_write => Fate::LoseReply,
            _ => return Fate::Pass,
        };
        self.injected += 1;
        fate
    }
}

async fn forward(State(proxy): State<Arc<Proxy>>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let is_question = head.uri.path().contains("selfsubjectaccessreviews") || head.uri.to_string().contains("dryRun");
    let is_write = head.method != "GET" && !is_question;
    let fate =
        proxy.state.lock().unwrap().fate(is_write, head.uri.query().is_some_and(|query| query.contains("watch=true")));
    let status = |code: u16| json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected", "reason": "Injected"});
    let reply =
        |code: u16, body: Value| Response::builder().status(code).body(Body::from(format!("{body}\n"))).unwrap();
    let cut_off = || {
        Response::new(Body::from_stream(futures::stream::iter([Err::<Vec<u8>, _>(std::io::Error::other("cut off"))])))
    };
    match fate {
        Fate::Refuse(code) => return reply(code, status(code)),
        Fate::Expire => return reply(200, json!({"type": "ERROR", "object": status(410)})),
        Fate::Hang => return std::future::pending().await,
        Fate::Pass | Fate::LoseReply => {}
    }
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else { return cut_off() };
    head.headers.remove("host");
    head.headers.insert("impersonate-user", ACCOUNT.parse().unwrap());
    let Ok(response) = proxy.client.send(http::Request::from_parts(head, body.to_vec().into())).await else {
        return cut_off();
    };
    if is_write && response.status().is_success() {
        let mut run = proxy.state.lock().unwrap();
        run.writes += 1;
        if run.fault == Fault::CrashAfterEach || run.fault == Fault::CrashAfter(run.writes) {
            run.injected += 1;
            proxy.restart(&mut run);
        }
    }
    if matches!(fate, Fate::LoseReply) { cut_off() } else { response.map(Body::new) }
}
