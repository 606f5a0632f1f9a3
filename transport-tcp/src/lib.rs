//! Weftlink's TCP backend, for IPv4 and IPv6.
//!
//! A link is one connection, which carries frames (`wire`). Its `outbox` holds what the kernel
//! has not taken, and its `inbox` what has not been polled. A one-sided write bypasses both: it
//! goes from the caller's buffer to the socket, and from the socket to one of the `regions`.

mod address;
mod inbox;
mod link;
mod links;
mod outbox;
mod readiness;
mod regions;
mod socket;
mod transport;
mod wire;

use std::collections::BTreeMap;

use weftlink_transport::{Backend, Device, Error, ErrorKind, Options, Result, Transport};

/// The TCP backend. Its transports listen on [`Options::local_ip`], at a port that the kernel
/// chooses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Backend for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn devices(&self, _options: &Options) -> Result<Vec<Device>> {
        let interfaces = if_addrs::get_if_addrs()
            .map_err(|cause| Error::system("list the network interfaces", cause))?;
        let mut addresses = BTreeMap::<String, Vec<String>>::new();
        for interface in interfaces.into_iter().filter(if_addrs::Interface::is_oper_up) {
            let ip = interface.ip().to_string();
            addresses.entry(interface.name).or_default().push(ip);
        }
        if addresses.is_empty() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "no network interface is up and has an address; try `ip link set lo up`",
            ));
        }
        Ok(addresses.into_iter().map(|(name, ips)| Device::new(name, ips.join(", "))).collect())
    }

    fn open(&self, options: &Options) -> Result<Box<dyn Transport>> {
        Ok(Box::new(transport::TcpTransport::open(options.local_ip)?))
    }
}
