//! Passes a layer's bytes on to peers as they come in. A blob cannot be read until it is whole.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

/// How many chunks a reader may be behind.
const QUEUE: usize = 4;
/// A reader may hold the transfer up for this long, and for a fifth of the time since its first chunk.
const PATIENCE: Duration = Duration::from_millis(250);

/// A peer that waits for a layer. If it is dropped, the peer gets the rest once the layer is whole.
pub struct Reader {
    /// Where its next chunk must begin.
    offset: u64,
    chunks: mpsc::Sender<Bytes>,
    began: Option<Instant>,
    waited: Duration,
}

impl Reader {
    pub fn new(offset: u64) -> (Self, mpsc::Receiver<Bytes>) {
        let (chunks, receiver) = mpsc::channel(QUEUE);
        (Self { offset, chunks, began: None, waited: Duration::ZERO }, receiver)
    }

    pub fn has_gone(&self) -> bool {
        self.chunks.is_closed()
    }

    /// Offers it the chunk that begins at `start`. Returns `None` if it has missed bytes, is too slow, or has gone.
    pub async fn offer(mut self, start: u64, chunk: &Bytes) -> Option<Self> {
        let skipped = usize::try_from(self.offset.checked_sub(start)?).ok()?;
        if skipped < chunk.len() {
            let (now, part) = (Instant::now(), chunk.slice(skipped..));
            let patience = (PATIENCE + self.began.get_or_insert(now).elapsed() / 5).saturating_sub(self.waited);
            self.offset += part.len() as u64;
            timeout(patience, self.chunks.send(part)).await.ok()?.ok()?;
            self.waited += now.elapsed();
        }
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: Bytes = Bytes::from_static(b"0123456789");

    #[tokio::test]
    async fn a_reader_gets_the_bytes_from_its_offset_on_or_none() {
        for (offset, expected) in [(20, Some("0123456789")), (27, Some("789")), (30, Some("")), (19, None)] {
            let (reader, mut chunks) = Reader::new(offset);
            let got = reader.offer(20, &CHUNK).await.map(|_| chunks.try_recv().unwrap_or_default());
            assert_eq!(got, expected.map(Bytes::from), "from {offset}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_takes_nothing_is_dropped_after_a_moment() {
        let ((mut reader, _chunks), began) = (Reader::new(0), Instant::now());
        for number in 0..QUEUE as u64 {
            reader = reader.offer(10 * number, &CHUNK).await.unwrap();
        }
        assert!(reader.offer(10 * QUEUE as u64, &CHUNK).await.is_none());
        assert_eq!(began.elapsed(), PATIENCE);
    }
}
