//! A way to the open registry that a test can hold shut, so that it decides when a pull ends. Local driver only.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

use super::eventually;

/// Gates that no test has taken. `gate6.test` is left for a test's own server, and `gate7.test` is always down.
static FREE: (Mutex<Vec<Gate>>, Mutex<u16>) = (Mutex::new(Vec::new()), Mutex::new(0));

#[derive(Default)]
struct State {
    open: bool,
    arrivals: usize,
}

pub struct Gate {
    number: u16,
    state: Arc<(Mutex<State>, Condvar)>,
}

impl Gate {
    pub const DOWN: &str = "gate7.test";

    /// Pulls through it hang until [`Self::open`] is called, or it is dropped.
    pub fn shut() -> Self {
        let gate = FREE.0.lock().unwrap().pop().unwrap_or_else(Self::listen);
        *gate.state.0.lock().unwrap() = State::default();
        gate
    }

    fn listen() -> Self {
        let mut next = FREE.1.lock().unwrap();
        let gate = Self { number: *next, state: Arc::default() };
        assert!(gate.number < 6, "there are only six gates");
        *next += 1;
        let (listener, state) = (TcpListener::bind(("10.88.0.1", 5010 + gate.number)).unwrap(), gate.state.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || forward(client, &state));
            }
        });
        gate
    }

    /// Pushes a sample image, and returns its name behind this gate.
    pub fn sample(&self, path: &str) -> String {
        super::sample_at(&format!("gate{}.test/{path}", self.number), 0)
    }

    pub fn until_pulls_wait(&self, count: usize) {
        eventually("pulls to reach the gate", || self.state.0.lock().unwrap().arrivals >= count);
    }

    pub fn open(&self) {
        self.state.0.lock().unwrap().open = true;
        self.state.1.notify_all();
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
        FREE.0.lock().unwrap().push(Self { number: self.number, state: self.state.clone() });
    }
}

fn forward(client: TcpStream, (state, opened): &(Mutex<State>, Condvar)) -> std::io::Result<()> {
    state.lock().unwrap().arrivals += 1;
    drop(opened.wait_while(state.lock().unwrap(), |state| !state.open));
    let registry = TcpStream::connect(super::OPEN_REGISTRY)?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = std::io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pump(&client, &registry));
        pump(&registry, &client);
    });
    Ok(())
}
