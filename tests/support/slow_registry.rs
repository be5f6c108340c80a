//! A way to a registry that limits the rate of its layers, and counts its bytes. Local driver only.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::{OPEN_REGISTRY, eventually};

pub const MIB: u64 = 1 << 20;
/// A download moves, so that it does not count as stalled, and takes minutes.
const TRICKLE: u64 = 64 << 10;
/// The start of each response passes at once, so that manifests do not queue behind layers.
const FREE_BYTES: usize = 16 << 10;
const PRIVATE_REGISTRY: &str = "10.88.0.1:5001";

/// One for each port. A test has it while it holds the [`SlowRegistry`].
static PORTS: [OnceLock<Arc<Mutex<State>>>; 6] = [const { OnceLock::new() }; 6];

#[derive(Default)]
struct State {
    is_taken: bool,
    is_private: bool,
    /// In bytes a second.
    rate: Option<u64>,
    rate_of_each_connection: Option<u64>,
    trickle_after: Option<u64>,
    failure: Option<Failure>,
    is_listening: bool,
    served: u64,
    /// When the bytes that have been let through will have been paid for.
    paid_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// Every request gets this, such as `503 Service Unavailable`.
    Status(&'static str),
    RefusesConnections,
}

pub struct SlowRegistry {
    pub host: String,
    state: Arc<Mutex<State>>,
}

impl SlowRegistry {
    /// In front of the open registry. `rate` is in bytes a second.
    pub fn open(rate: Option<u64>) -> Self {
        Self::take(State { rate, ..State::default() })
    }

    /// As a cloud's registry, it limits each connection and not their sum.
    pub fn per_connection(rate: u64) -> Self {
        Self::take(State { rate_of_each_connection: Some(rate), ..State::default() })
    }

    /// In front of the registry whose password only the kubelets have.
    pub fn cloud(rate: Option<u64>) -> Self {
        Self::take(State { rate, is_private: true, ..State::default() })
    }

    fn take(wanted: State) -> Self {
        let prefix = if wanted.is_private { "slow-cloud" } else { "slow" };
        for (number, port) in PORTS.iter().enumerate() {
            let state = port.get_or_init(|| listen(number));
            let mut held = state.lock().unwrap();
            if !held.is_taken {
                *held = State { is_taken: true, is_listening: held.is_listening, ..wanted };
                return Self { host: format!("{prefix}{number}.test"), state: state.clone() };
            }
        }
        panic!("there are only six slow registries");
    }

    pub fn name(&self, path: &str) -> String {
        format!("{}/{path}", self.host)
    }

    /// Slows to a trickle once this much more has been served, until [`Self::go_on`].
    pub fn trickle_after(&self, bytes: u64) {
        let mut state = self.state.lock().unwrap();
        state.trickle_after = Some(state.served + bytes);
    }

    pub fn until_trickling(&self) {
        eventually("the registry to slow down", || self.state.lock().unwrap().is_trickling());
    }

    pub fn go_on(&self) {
        self.state.lock().unwrap().trickle_after = None;
    }

    /// `None` ends the failure.
    pub fn fail(&self, failure: Option<Failure>) {
        self.state.lock().unwrap().failure = failure;
        let listens = failure != Some(Failure::RefusesConnections);
        eventually("the registry's port to change", || self.state.lock().unwrap().is_listening == listens);
    }

    /// How many times `bytes` have been served since the last call.
    pub fn take_copies(&self, bytes: u64) -> f64 {
        std::mem::take(&mut self.state.lock().unwrap().served) as f64 / bytes as f64
    }
}

impl Drop for SlowRegistry {
    fn drop(&mut self) {
        self.fail(None);
        *self.state.lock().unwrap() = State { is_listening: true, ..State::default() };
    }
}

impl State {
    fn is_trickling(&self) -> bool {
        self.trickle_after.is_some_and(|limit| self.served > limit)
    }

    /// Returns how long to wait before sending these bytes.
    fn pay_for(&mut self, bytes: usize, connection_paid_until: &mut Option<Instant>) -> Duration {
        let rate = self.is_trickling().then_some(TRICKLE).or(self.rate);
        pay(&mut self.paid_until, bytes, rate).max(pay(connection_paid_until, bytes, self.rate_of_each_connection))
    }
}

fn pay(paid_until: &mut Option<Instant>, bytes: usize, rate: Option<u64>) -> Duration {
    let Some(rate) = rate else { return Duration::ZERO };
    // A thread that wakes late must not lower the rate.
    let earliest = Instant::now() - Duration::from_millis(50);
    let start = paid_until.map_or(earliest, |time| time.max(earliest));
    let end = *paid_until.insert(start + Duration::from_secs_f64(bytes as f64 / rate as f64));
    end.saturating_duration_since(Instant::now())
}

fn listen(number: usize) -> Arc<Mutex<State>> {
    let bind = move || {
        let listener = TcpListener::bind(("10.88.0.1", 5020 + number as u16)).unwrap();
        listener.set_nonblocking(true).unwrap();
        listener
    };
    let (mut listener, state) = (Some(bind()), Arc::new(Mutex::new(State { is_listening: true, ..State::default() })));
    let shared = state.clone();
    std::thread::spawn(move || {
        loop {
            let listens = shared.lock().unwrap().failure != Some(Failure::RefusesConnections);
            listener = listens.then(|| listener.take().unwrap_or_else(bind));
            shared.lock().unwrap().is_listening = listens;
            match listener.as_ref().map(TcpListener::accept) {
                Some(Ok((client, _))) => {
                    let state = shared.clone();
                    std::thread::spawn(move || forward(&client, &state));
                }
                _ => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    });
    state
}

fn forward(client: &TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let is_private = state.lock().unwrap().is_private;
    let registry = &TcpStream::connect(if is_private { PRIVATE_REGISTRY } else { OPEN_REGISTRY })?;
    let (response_bytes, paid_until) = (AtomicUsize::new(0), Mutex::new(None));
    let pump = |mut from: &TcpStream, mut to: &TcpStream, may_send: &dyn Fn(usize) -> bool| {
        let mut buffer = vec![0; 32 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if !may_send(count) || to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        // A pull that is cancelled must stop costing bytes at once.
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    };
    let respond = |count| {
        if response_bytes.fetch_add(count, Ordering::Relaxed) + count > FREE_BYTES {
            let pause = state.lock().unwrap().pay_for(count, &mut paid_until.lock().unwrap());
            std::thread::sleep(pause);
        }
        state.lock().unwrap().served += count as u64;
        true
    };
    let take_request = |_| {
        response_bytes.store(0, Ordering::Relaxed);
        let failure = state.lock().unwrap().failure;
        if let Some(Failure::Status(status)) = failure {
            let response = format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            let _ = { client }.write_all(response.as_bytes());
        }
        failure.is_none()
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pump(client, registry, &take_request));
        pump(registry, client, &respond);
    });
    Ok(())
}
