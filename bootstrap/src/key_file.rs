//! The per-user key file, which stands in for `WEFTLINK_SECRET`.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;
use weftlink_transport::settings::Settings;

use crate::secret::MIN_SECRET_CHARACTERS;
use crate::{Error, Secret};

const KEY_FILE: &str = "WEFTLINK_KEY_FILE";
const MAX_BYTES: u64 = 4096;

/// The key that `WEFTLINK_KEY_FILE` names, or else the one in the user's home. If there is no
/// such file, it is made.
pub(crate) fn read_or_create(settings: &Settings) -> Result<Secret, Error> {
    let path = path(settings)?;
    let failed = |cause| Error::KeyFile { path: path.display().to_string(), cause };
    let opened = match open(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            let text = format!("weftlink-key-1-{}\n", Secret::random_text()?);
            create(&path, &text).map_err(|cause| failed(format!("cannot be made: {cause}")))?;
            open(&path)
        }
        opened => opened,
    };
    read(opened.map_err(unreadable).map_err(failed)?).map_err(failed)
}

pub(crate) fn path(settings: &Settings) -> Result<PathBuf, Error> {
    // Not XDG_CONFIG_HOME, which a login shell may set and a batch job not.
    let named = settings.text(KEY_FILE)?.unwrap_or("~/.config/weftlink/key");
    let Some(in_home) = named.strip_prefix("~/") else { return Ok(named.into()) };
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    home.map(|home| home.join(in_home)).ok_or_else(|| Error::KeyFile {
        path: named.to_owned(),
        cause: "cannot be found, for this user has no home".to_owned(),
    })
}

fn open(path: &Path) -> io::Result<File> {
    // A FIFO would otherwise block us for ever.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// The file appears whole or not at all, and of ranks that race, the first wins. On NFS the last
/// step is a hard link, which is atomic there too.
fn create(path: &Path, text: &str) -> io::Result<()> {
    match draft(path, text.as_bytes())?.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

/// A private file with these bytes, in the folder of `path`, which is made if need be.
pub(crate) fn draft(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = NamedTempFile::new_in(folder)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    Ok(draft)
}

fn read(file: File) -> Result<Secret, String> {
    let status = file.metadata().map_err(unreadable)?;
    let (mode, owner) = (status.mode() & 0o777, status.uid());
    if !status.is_file() {
        return Err("is not a file".to_owned());
    }
    if mode & 0o077 != 0 {
        return Err(format!(
            "has mode {mode:04o}, so others can read or change it; delete it to get a new key, or \
             `chmod 600` it if nobody has"
        ));
    }
    if owner != rustix::process::geteuid().as_raw() {
        return Err(format!("belongs to user {owner}, who can read it"));
    }
    if status.len() > MAX_BYTES {
        return Err(format!("has more than {MAX_BYTES} bytes"));
    }
    let text = io::read_to_string(file.take(MAX_BYTES)).map_err(unreadable)?;
    let text = text.trim_start_matches('\u{feff}').trim();
    // Copies of several lines could differ unseen, in their line ends.
    if text.contains(char::is_control) {
        return Err("must be one line of UTF-8 text".to_owned());
    }
    Secret::new(text).map_err(|_| {
        format!("has fewer than {MIN_SECRET_CHARACTERS} characters; delete it to get a new key")
    })
}

fn unreadable(cause: io::Error) -> String {
    format!("cannot be read: {cause}")
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;

    use tempfile::TempDir;

    use super::*;

    const TEXT: &str = "a key that a person typed";

    fn proof(path: &Path) -> Result<[u8; 32], String> {
        let mut settings = Settings::default();
        settings.set(KEY_FILE, path);
        Secret::of_user(&settings).map(|secret| secret.sign(&[])).map_err(|error| error.to_string())
    }

    fn proof_of(bytes: impl AsRef<[u8]>, mode: u32) -> Result<[u8; 32], String> {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        proof(file.path())
    }

    #[test]
    fn racing_first_users_all_get_one_private_key() {
        for _ in 0..10 {
            let home = TempDir::new().unwrap();
            let (path, barrier) = (home.path().join("a/b/key"), Barrier::new(16));
            let proofs: Vec<_> = std::thread::scope(|scope| {
                let race = || (barrier.wait(), proof(&path).unwrap()).1;
                let racers: Vec<_> = (0..16).map(|_| scope.spawn(race)).collect();
                racers.into_iter().map(|racer| racer.join().unwrap()).collect()
            });
            let stored = Secret::new(&fs::read_to_string(&path).unwrap()).unwrap();
            assert_eq!(proofs, [stored.sign(&[]); 16]);
            let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
            assert_eq!((mode(&path), mode(path.parent().unwrap())), (0o600, 0o700));
            assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_key_means_what_the_same_text_in_the_variable_does() {
        let expected = Secret::new(TEXT).unwrap().sign(&[]);
        for text in [TEXT.to_owned(), format!("\u{feff}{TEXT}\r\n"), format!("\n {TEXT} \n\n")] {
            assert_eq!(proof_of(text, 0o400), Ok(expected));
        }
        let mut settings = Settings::default();
        settings.set(KEY_FILE, "/dev/null/key");
        settings.set("WEFTLINK_SECRET", TEXT);
        assert_eq!(Secret::of_user(&settings).unwrap().sign(&[]), expected);
    }

    #[test]
    fn a_key_that_others_can_reach_is_refused_and_not_shown() {
        for mode in [0o644, 0o640, 0o604, 0o620] {
            let message = proof_of(TEXT, mode).unwrap_err();
            assert!(message.contains(&format!("mode {mode:04o}, so others can read")), "{message}");
            assert!(message.contains("chmod 600") && !message.contains(TEXT), "{message}");
        }
    }

    #[test]
    fn what_is_no_key_is_refused_with_the_cause() {
        let wide: Vec<u8> = TEXT.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let folder = TempDir::new().unwrap();
        let fifo = folder.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, Mode::RUSR).unwrap();
        for (outcome, cause) in [
            (proof_of("", 0o600), "fewer than 16"),
            (proof_of(format!("{TEXT}\n{TEXT}"), 0o600), "one line"),
            (proof_of(wide, 0o600), "UTF-8"),
            (proof_of([0xff; 32], 0o600), "UTF-8"),
            (proof_of([b'k'; 4097], 0o600), "more than 4096"),
            (proof(&fifo), "not a file"),
            (proof(folder.path()), "not a file"),
            (proof(Path::new("/proc/none/key")), "cannot be made"),
        ] {
            let message = outcome.unwrap_err();
            assert!(message.contains(cause) && message.contains("WEFTLINK_SECRET"), "{message}");
        }
    }
}
