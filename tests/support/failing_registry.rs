//! A registry that gives every request the same error. Local driver only, and only for tests that run alone.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Mutex, Once};

/// The status line's end, and the requests that it has been the answer to.
static STATE: Mutex<(&str, usize)> = Mutex::new(("", 0));
static LISTENING: Once = Once::new();

pub struct FailingRegistry;

impl FailingRegistry {
    /// It is also the mirror in front of `mirrored.test`.
    pub const HOST: &str = "gate6.test";

    /// `status` is such as `429 Too Many Requests`.
    pub fn answering(status: &'static str) -> Self {
        *STATE.lock().unwrap() = (status, 0);
        LISTENING.call_once(|| {
            let listener = TcpListener::bind("10.88.0.1:5016").unwrap();
            std::thread::spawn(move || {
                for mut client in listener.incoming().flatten() {
                    let lines = BufReader::new(&client).lines().map_while(Result::ok);
                    lines.take_while(|line| !line.is_empty()).for_each(drop);
                    let (status, requests) = &mut *STATE.lock().unwrap();
                    *requests += 1;
                    let _ = write!(client, "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
                }
            });
        });
        Self
    }

    pub fn requests(&self) -> usize {
        STATE.lock().unwrap().1
    }
}
