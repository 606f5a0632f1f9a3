//! Removes the files that the `shm` provider leaves in /dev/shm when a process is killed.
//!
//! Each transport holds a lock on its own file, which the kernel releases when the process ends. One
//! that closes removes those of its peers' files that nobody holds.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;

use weftlink_transport::fork::Private;

pub(crate) struct Litter {
    _lock: Private<File>,
    peers: RefCell<BTreeSet<PathBuf>>,
}

/// The file of an endpoint with a name such as `fi_shm://PID:UID:N`.
fn file_of(name: &[u8]) -> Option<PathBuf> {
    let name = str::from_utf8(name).ok()?.trim_end_matches('\0').strip_prefix("fi_shm://")?;
    let is_plain = name.split(':').map(|number| number.parse::<u32>().is_ok()).eq([true; 3]);
    is_plain.then(|| PathBuf::from("/dev/shm").join(name))
}

impl Litter {
    /// `None` if the endpoint has no such file.
    pub(crate) fn watch(own_name: &[u8]) -> Option<Self> {
        let file = Private::new(File::open(file_of(own_name)?).ok()?);
        // It waits only for a peer that is trying an earlier file of this name.
        file.lock().ok()?;
        Some(Self { _lock: file, peers: RefCell::default() })
    }

    pub(crate) fn note(&self, peer_name: &[u8]) {
        self.peers.borrow_mut().extend(file_of(peer_name));
    }
}

impl Drop for Litter {
    fn drop(&mut self) {
        for path in self.peers.get_mut().iter() {
            if File::open(path).is_ok_and(|file| file.try_lock().is_ok()) {
                // Another survivor may have been quicker.
                let _ = std::fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_of_the_providers_own_form_has_a_file() {
        assert_eq!(file_of(b"fi_shm://12:0:3\0"), Some("/dev/shm/12:0:3".into()));
        for name in ["fi_shm://../../etc/passwd", "fi_shm://12:0", "fi_shm://1:2:3/4", "12:0:3", ""]
        {
            assert_eq!(file_of(name.as_bytes()), None, "{name}");
        }
    }
}
