use std::net::{IpAddr, Ipv4Addr};

use crate::settings::Settings;
use crate::{Device, Error, ErrorKind, Ports, Result, Transport};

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

    /// Whether other hosts can reach its transports even if [`Options::local_ip`] is loopback. A
    /// job on one host opens such a backend only if it is named.
    fn is_open_to_other_hosts(&self) -> bool {
        false
    }

    /// Its devices on this host, the best first, including those that cannot be used now.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable), saying why and what to install, if there
    /// are none. [`Invalid`](ErrorKind::Invalid) for a malformed setting.
    fn devices(&self, options: &Options) -> Result<Vec<Device>>;

    /// Opens a transport on one of its devices, which accepts links from then on.
    ///
    /// # Errors
    /// As for [`devices`](Self::devices), or the system's refusal.
    fn open(&self, device: &Device, options: &Options) -> Result<Box<dyn Transport>>;

    /// Opens a transport on the device that a job would prefer. A backend does not override this.
    ///
    /// # Errors
    /// As for [`open`](Self::open), or if `WEFTLINK_DEVICES` leaves no device that can be used.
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
    /// Whether all peers are known to be on this host.
    pub is_on_one_host: bool,
    /// The user's settings, from which a backend reads its own.
    pub settings: Settings,
}

impl Options {
    /// The ports that a backend may listen on.
    ///
    /// # Errors
    /// [`Invalid`](ErrorKind::Invalid) if the setting is malformed.
    pub fn ports(&self) -> Result<Ports> {
        Ports::read(&self.settings).map_err(|cause| Error::new(ErrorKind::Invalid, cause))
    }
}

impl Default for Options {
    fn default() -> Self {
        let local_ip = Ipv4Addr::LOCALHOST.into();
        Self { local_ip, is_on_one_host: false, settings: Settings::default() }
    }
}
