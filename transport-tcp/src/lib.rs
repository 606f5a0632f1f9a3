//! Weftlink's TCP backend, for IPv4 and IPv6.
//!
//! A link is one connection, which carries frames (`wire`). Its `outbox` holds what the kernel
//! has not taken, and its `inbox` what has not been polled. A one-sided write bypasses both: it
//! goes from the caller's buffer to the socket, and from the socket to one of the `regions`.

mod address;
#[cfg(test)]
mod formats;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod inbox;
mod link;
mod links;
mod outbox;
mod readiness;
mod regions;
mod silence;
mod socket;
mod transport;
mod wire;

use weftlink_transport::interfaces::Interface;
use weftlink_transport::{Backend, Device, Options, Result, Transport};

/// The TCP backend. A transport listens on [`Options::local_ip`], or on an interface that
/// `WEFTLINK_DEVICES` lists, at a port that `WEFTLINK_PORTS` allows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Backend for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn devices(&self, options: &Options) -> Result<Vec<Device>> {
        let interfaces = Interface::all(options.local_ip.to_canonical())?;
        Ok(interfaces.iter().map(Interface::to_device).collect())
    }

    fn open(&self, device: &Device, options: &Options) -> Result<Box<dyn Transport>> {
        let local_ip = options.local_ip.to_canonical();
        let interface = Interface::find(&device.name, local_ip)?;
        let silence = silence::Silence::new(&options.settings)?;
        Ok(Box::new(transport::TcpTransport::open(
            interface.ip(local_ip),
            options.ports()?,
            interface.megabits(),
            silence,
        )?))
    }
}
