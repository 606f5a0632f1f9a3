use std::net::{IpAddr, Ipv4Addr};

use crate::settings::Settings;
use crate::{Device, Result, Transport};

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

    /// Its devices on this host, the best first, including those that cannot be used now.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable), saying why and what to install, if there
    /// are none. [`Invalid`](crate::ErrorKind::Invalid) for a malformed setting.
    fn devices(&self, options: &Options) -> Result<Vec<Device>>;

    /// Opens a transport on one of its devices, which accepts links from then on.
    ///
    /// # Errors
    /// As for [`devices`](Self::devices), or the system's refusal.
    fn open(&self, device: &Device, options: &Options) -> Result<Box<dyn Transport>>;

    /// Opens a transport on the device that a job would prefer. A backend does not override this.
    ///
    /// # Errors
    /// As for [`choose_devices`](crate::choose_devices) and [`open`](Self::open).
    fn open_preferred(&self, options: &Options) -> Result<Box<dyn Transport>> {
        let devices = crate::choose_devices(self.devices(options)?, &options.settings)?;
        self.open(&devices[0], options)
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
