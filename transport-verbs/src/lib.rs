//! Weftlink's backend for InfiniBand and RoCE, on libibverbs.
//!
//! A transport uses one `port`. Each of its `links` is a reliable connected queue pair, whose two
//! ends find each other through the `mailbox`. All links share one completion queue and one pool
//! of `receives`. `ibv` wraps the library, which is loaded on first use.

mod batch;
mod choice;
mod config;
mod ibv;
mod link;
mod links;
mod mailbox;
mod port;
mod receives;
mod regions;
#[cfg(test)]
mod tests;
mod transport;
mod wake;
mod wire;

use weftlink_transport::{Backend, Device, Options, Result, Transport};

use crate::choice::Filter;
use crate::config::Config;
use crate::port::Port;
use crate::transport::VerbsTransport;

/// The verbs backend. A transport uses the fastest active port, or the first active one that
/// `WEFTLINK_DEVICES` names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verbs;

impl Backend for Verbs {
    fn name(&self) -> &str {
        "verbs"
    }

    /// Every port that `WEFTLINK_DEVICES` allows, starting with the one that `open` would use.
    fn devices(&self, options: &Options) -> Result<Vec<Device>> {
        let (ports, _) = ranked_ports(options)?;
        let memlock = ibv::describe_memlock_limit();
        let describe = |port: &Port| {
            Device::new(port.name(), format!("{}; memlock limit {memlock}", port.describe()))
        };
        Ok(ports.iter().map(describe).collect())
    }

    fn open(&self, options: &Options) -> Result<Box<dyn Transport>> {
        let (mut ports, config) = ranked_ports(options)?;
        Ok(Box::new(VerbsTransport::open(ports.swap_remove(0), &config)?))
    }
}

/// The allowed ports. The first is usable, and the best.
fn ranked_ports(options: &Options) -> Result<(Vec<Port>, Config)> {
    let config = Config::read(&options.settings)?;
    let ports = Port::all(ibv::load(&config.library)?, &config)?;
    Ok((Filter::rank(config.devices.as_ref(), ports)?, config))
}

/// A number that no peer can guess.
fn random() -> Result<u64> {
    getrandom::u64().map_err(|cause| {
        weftlink_transport::Error::system(
            "get a random number",
            std::io::Error::other(cause.to_string()),
        )
    })
}
