//! The content store's files, which can be read while they are written. No API offers that.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

pub const READ_BYTES: u64 = 256 << 10;
/// A download that has been aborted starts again in another file.
const REOPEN_AFTER: Duration = Duration::from_millis(500);

/// The folder of a content store.
#[derive(Clone)]
pub struct Files(Arc<Path>);

impl Files {
    /// The layout is not a public interface, so it is checked against the digest of a blob that the API knows.
    pub fn open(folder: &Path, known_blob: &str) -> Option<Self> {
        Some(Self(folder.into())).filter(|files| files.blob(known_blob).is_some_and(|path| path.is_file()))
    }

    /// `None` unless the digest is of the form `ALGORITHM:HEX`.
    fn blob(&self, digest: &str) -> Option<PathBuf> {
        let (algorithm, hex) = digest.split_once(':')?;
        let is_word = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        (is_word(algorithm) && is_word(hex)).then(|| self.0.join("blobs").join(algorithm).join(hex))
    }

    /// Each download has a folder, in which the file `ref` names it.
    fn download(&self, digest: &str) -> Option<PathBuf> {
        let is_its = |name: String| name.starts_with("k8s.io/") && name.ends_with(&format!("/layer-{digest}"));
        let mut folders = std::fs::read_dir(self.0.join("ingest")).ok()?.flatten().map(|entry| entry.path());
        Some(folders.find(|folder| std::fs::read_to_string(folder.join("ref")).is_ok_and(is_its))?.join("data"))
    }

    pub fn reader(&self, digest: &str) -> FileReader {
        FileReader { files: self.clone(), digest: digest.to_owned(), open: None }
    }
}

/// Reads one layer. Its file is renamed when it is whole, so an open one reads on to the end.
pub struct FileReader {
    files: Files,
    digest: String,
    open: Option<OpenFile>,
}

struct OpenFile {
    file: File,
    is_blob: bool,
    last_grew: Instant,
}

impl FileReader {
    /// The bytes have just been written, and so come from memory. That is why this may block.
    pub fn read(&mut self, offset: u64, is_held: bool) -> io::Result<Bytes> {
        if self.open.as_ref().is_none_or(|open| open.is_blob != is_held || open.last_grew.elapsed() > REOPEN_AFTER) {
            let path = if is_held { self.files.blob(&self.digest) } else { self.files.download(&self.digest) };
            let file = path.and_then(|path| File::open(path).ok());
            let reopened = file.map(|file| OpenFile { file, is_blob: is_held, last_grew: Instant::now() });
            self.open = reopened.or(self.open.take());
        }
        let Some(open) = &mut self.open else { return Ok(Bytes::new()) };
        let mut data = vec![0; open.file.metadata()?.len().saturating_sub(offset).min(READ_BYTES) as usize];
        let count = open.file.read_at(&mut data, offset)?;
        data.truncate(count);
        if count > 0 {
            open.last_grew = Instant::now();
        }
        Ok(data.into())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_layer_is_read_as_it_grows_and_after_it_has_been_renamed() {
        let folder = tempfile::tempdir().unwrap();
        let (blobs, ingest) = (folder.path().join("blobs/sha256"), folder.path().join("ingest/any"));
        [&blobs, &ingest].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
        fs::write(blobs.join("aa"), "").unwrap();
        assert!(["sha256:bb", "sha256:../sha256/aa"].iter().all(|known| Files::open(folder.path(), known).is_none()));
        let mut reader = Files::open(folder.path(), "sha256:aa").unwrap().reader("sha256:bb");
        assert_eq!(reader.read(0, false).unwrap(), "");

        fs::write(ingest.join("ref"), "k8s.io/1/layer-sha256:bb").unwrap();
        fs::write(ingest.join("data"), "one").unwrap();
        assert_eq!([0, 3].map(|offset| reader.read(offset, false).unwrap()), ["one", ""]);
        fs::write(ingest.join("data"), "one two").unwrap();
        fs::rename(ingest.join("data"), blobs.join("bb")).unwrap();
        assert_eq!([false, true].map(|is_held| reader.read(3, is_held).unwrap()), [" two"; 2]);
    }
}
