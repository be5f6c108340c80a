//! Judges from a layer's bytes how large it will be when it is unpacked. A kubelet's pull can be stopped only between
//! files, which is too late for a layer of one huge file. And a small disk can fill between two looks at it.

use std::cell::Cell;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::store::{self, Reader, Store};
use crate::https::Error;
use crate::protocol::Layer;

/// gzip cannot compress by more.
const LARGEST_RATIO: u64 = 1032;
/// A guess from less of a layer would say too little.
const LEAST_SAMPLE: u64 = 1 << 20;
/// A guess counts only when the download is this close to its end. Until then there is time to know better.
const LAST_MOMENT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);
const TAR_BLOCK: usize = 512;

pub fn could_exceed(layers: &[Layer], room: u64) -> bool {
    store::compressed_bytes(layers).saturating_mul(LARGEST_RATIO) > room
}

/// The unpacked size of a layer that the node has, as far as that is needed to show it to be more than `room`.
pub async fn size_above(store: &impl Store, layer: &Layer, room: u64) -> Option<u64> {
    let mut inflater = Inflater::new(store, layer).ok()?;
    while inflater.next_estimate().await.ok()?.is_some() {
        let known = inflater.inflated.0.lock().least_length();
        if known > room {
            return Some(known);
        }
    }
    None
}

/// Returns the layers' unpacked size, but only if that proves to be more than `room`.
pub async fn until_larger(store: &impl Store, layers: &[Layer], room: u64) -> u64 {
    let sizes: Vec<_> = layers.iter().map(|_| Cell::new(0)).collect();
    let total = || sizes.iter().map(Cell::get).fold(0, u64::saturating_add);
    let judge = async |(layer, size): (&Layer, &Cell<u64>)| {
        let mut inflater = Inflater::new(store, layer).ok()?;
        // A layer that cannot be read is left to the watch on the disk.
        while let Some(estimate) = inflater.next_estimate().await.ok()? {
            size.set(estimate);
            if total() > room {
                return Some(total());
            }
        }
        None
    };
    let mut verdicts = FuturesUnordered::from_iter(layers.iter().zip(&sizes).map(judge));
    while let Some(verdict) = verdicts.next().await {
        if let Some(bytes) = verdict {
            return bytes;
        }
    }
    std::future::pending().await
}

/// The length of a tar archive, as far as its bytes so far show it. A file's header tells its size ahead of its content.
#[derive(Default)]
struct Archive {
    seen: u64,
    /// Where the file that is arriving ends, and the next header begins.
    next_header: u64,
    header: Vec<u8>,
}

impl Archive {
    fn add(&mut self, mut data: &[u8]) {
        let end = self.seen + data.len() as u64;
        while self.next_header < end && !data.is_empty() {
            let content_left = self.next_header.saturating_sub(self.seen) as usize;
            let rest = &data[content_left..];
            let (part, after) = rest.split_at(rest.len().min(TAR_BLOCK - self.header.len()));
            self.header.extend_from_slice(part);
            self.seen = end - after.len() as u64;
            data = after;
            if self.header.len() == TAR_BLOCK {
                let header = tar::Header::from_byte_slice(&self.header);
                let is_header = header.as_ustar().is_some() || header.as_gnu().is_some();
                let size = header.entry_size().ok().filter(|_| is_header).unwrap_or(0);
                self.next_header =
                    self.seen.saturating_add(size.div_ceil(TAR_BLOCK as u64).saturating_mul(TAR_BLOCK as u64));
                self.header.clear();
            }
        }
        self.seen = end;
    }

    fn least_length(&self) -> u64 {
        self.seen.max(self.next_header)
    }
}

/// Where a decoder writes to.
#[derive(Clone, Default)]
struct Sink(Arc<Mutex<Archive>>);

impl Write for Sink {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.lock().add(data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Decompresses one layer as it arrives.
struct Inflater<'a, S: Store> {
    store: &'a S,
    layer: &'a Layer,
    reader: S::Reader,
    read: u64,
    /// It is away while another thread uses it.
    decoder: Option<Box<dyn Write + Send>>,
    inflated: Sink,
    /// When the download was first seen, and how far it was then.
    first_seen: Option<(Instant, u64)>,
}

impl<'a, S: Store> Inflater<'a, S> {
    fn new(store: &'a S, layer: &'a Layer) -> io::Result<Self> {
        let inflated = Sink::default();
        let decoder: Box<dyn Write + Send> = match layer.media_type.rsplit(['.', '+']).next() {
            Some("gzip") => Box::new(flate2::write::MultiGzDecoder::new(inflated.clone())),
            Some("zstd") => Box::new(zstd::stream::write::Decoder::new(inflated.clone())?),
            _ => Box::new(inflated.clone()),
        };
        let reader = store.reader(&layer.digest);
        Ok(Self { store, layer, reader, read: 0, decoder: Some(decoder), inflated, first_seen: None })
    }

    /// Takes in the next bytes. Returns `None` after the last.
    async fn next_estimate(&mut self) -> Result<Option<u64>, Error> {
        let Layer { digest, size, .. } = self.layer;
        while self.read < *size {
            let downloaded = self.store.activity().await?.downloads.get(digest).copied();
            let is_held = downloaded.is_none() && self.store.blob(digest).await?.is_some();
            let chunk = self.reader.read(self.read, is_held).await?;
            let Some(mut decoder) = self.decoder.take_if(|_| !chunk.is_empty()) else {
                sleep(POLL).await;
                continue;
            };
            self.read += chunk.len() as u64;
            let inflate = move || decoder.write_all(&chunk).and_then(|()| decoder.flush()).map(|()| decoder);
            self.decoder = Some(tokio::task::spawn_blocking(inflate).await??);

            let must_guess = self.is_nearly_here(downloaded.unwrap_or(*size)) && self.read >= LEAST_SAMPLE;
            let archive = self.inflated.0.lock();
            let guess = u128::from(archive.seen) * u128::from(*size) / u128::from(self.read);
            let guess = if must_guess { u64::try_from(guess).unwrap_or(u64::MAX) } else { 0 };
            return Ok(Some(guess.max(archive.least_length())));
        }
        Ok(None)
    }

    fn is_nearly_here(&mut self, downloaded: u64) -> bool {
        let (since, downloaded_then) = *self.first_seen.get_or_insert((Instant::now(), downloaded));
        let left = self.layer.size.saturating_sub(downloaded) as f64;
        let came = downloaded.saturating_sub(downloaded_then) as f64;
        left == 0.0 || left * since.elapsed().as_secs_f64() < came * LAST_MOMENT.as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_size_is_known_from_its_header_however_the_bytes_are_cut() {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, size) in [("empty", 0), ("small", 700), ("large", 100_000)] {
            let mut header = tar::Header::new_ustar();
            header.set_size(size as u64);
            builder.append_data(&mut header, name, &vec![b'7'; size][..]).unwrap();
        }
        let bytes = builder.into_inner().unwrap();
        // Three headers, and the two blocks of the small file.
        let (start, rest) = bytes.split_at(5 * TAR_BLOCK);
        for piece in [1, 100, 512, 513, 5000] {
            let mut archive = Archive::default();
            start.chunks(piece).for_each(|chunk| archive.add(chunk));
            assert_eq!(archive.least_length(), 2560 + 100_352, "{piece}");
            rest.chunks(piece).for_each(|chunk| archive.add(chunk));
            assert_eq!(archive.least_length(), bytes.len() as u64, "{piece}");
        }
    }
}
