use std::net::{IpAddr, Ipv4Addr};

use crate::settings::Settings;
use crate::{Result, Transport};

/// One kind of fabric. It lists its devices and opens transports on them.
pub trait Backend: Send + Sync {
    /// The lower-case name that `WEFTLINK_BACKEND` takes, of at most 32 bytes.
    fn name(&self) -> &str;

    /// Whether a job that names no backend should open it. One that is slow to load says no,
    /// unless a cheap look shows that it is needed.
    fn is_wanted_by_default(&self, options: &Options) -> bool {
        let _ = options;
        true
    }

    /// The devices that it can use on this host.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable), saying why and what to install, if there
    /// are none.
    fn devices(&self, options: &Options) -> Result<Vec<Device>>;

    /// Opens a transport, which accepts links from then on.
    ///
    /// # Errors
    /// As for [`devices`](Self::devices), or the system's refusal.
    fn open(&self, options: &Options) -> Result<Box<dyn Transport>>;
}

/// A device, as `weftlink info` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The system's name for it, such as `eth0`.
    pub name: String,
    /// One line of whatever a user needs to know about it.
    pub description: String,
}

impl Device {
    /// A device with this name and description.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self { name: name.into(), description: description.into() }
    }
}

/// What a backend is told when it is opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The address of this host that peers can reach. The default is IPv4 loopback.
    pub local_ip: IpAddr,
    /// The user's settings, from which a backend reads its own.
    pub settings: Settings,
}

impl Default for Options {
    fn default() -> Self {
        Self { local_ip: Ipv4Addr::LOCALHOST.into(), settings: Settings::default() }
    }
}
