//! What launchers and other ranks leave for a rank to read, for fuzzing.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

pub(crate) use super::pmi::fuzz as pmi;

pub(crate) fn note_seeds() -> Vec<Vec<u8>> {
    vec![b"node-07.example".into(), vec![b'n'; 255]]
}

pub(crate) fn note(bytes: &[u8]) -> bool {
    let mut file = File::from(memfd_create("note", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let Ok(host) = super::note::wait_for(path.as_ref(), Duration::ZERO) else { return false };
    assert_eq!(host.as_bytes(), bytes);
    assert_is_a_name(&host);
    true
}

pub(crate) fn node_seeds() -> Vec<Vec<u8>> {
    vec![b"gpu-7,gpu-9".into(), b"rack[1-2]-node[08-16,20].example,login".into()]
}

pub(crate) fn nodes(bytes: &[u8]) -> bool {
    let Some(node) = super::slurm::first_node(&String::from_utf8_lossy(bytes)) else {
        return false;
    };
    assert_is_a_name(&node);
    assert_eq!(super::slurm::first_node(&format!("{node},other")), Some(node));
    true
}

/// It goes to the resolver, and into messages.
fn assert_is_a_name(host: &str) {
    assert!((1..256).contains(&host.len()) && host.bytes().all(|byte| byte.is_ascii_graphic()));
}
