//! The shared-memory backend.
//!
//! A link is one memfd, which holds a ring in each direction, and one Unix socket in the abstract
//! namespace. The socket carries the memfd, wakes a sleeping peer, and tells of its death. Neither
//! has a name in any file system, so nothing is left behind however a process ends.

mod address;
#[cfg(all(test, not(loom)))]
mod formats;
#[cfg(all(any(test, fuzzing), not(loom)))]
#[doc(hidden)]
pub mod fuzz;
mod grant;
mod link;
mod mapping;
mod one_sided;
mod prefetch;
mod ring;
mod roster;
mod socket;
mod stores;
mod sync;
mod transport;
mod wake;
mod window;

use weftlink_transport::{Backend, Device, Options, Result, Transport, Usage};

/// The version of the address, the socket's messages, the mapped layout and the keys.
const FORMAT_VERSION: u8 = 1;

/// Shared memory, between the processes of one user on one host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shm;

impl Backend for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn devices(&self, _: &Options) -> Result<Vec<Device>> {
        link::Segment::create()?;
        let pull = if one_sided::can_read_processes() { "allowed" } else { "denied (not needed)" };
        let mut device =
            Device::new("memfd", format!("rings in shared memory; process_vm_readv {pull}"));
        device.usage = Usage::AsFallback;
        Ok(vec![device])
    }

    fn open(&self, _: &Device, options: &Options) -> Result<Box<dyn Transport>> {
        Ok(Box::new(transport::ShmTransport::open(options)?))
    }
}
