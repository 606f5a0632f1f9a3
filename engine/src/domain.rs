use std::sync::Arc;

use weftlink_bootstrap::Secret;
use weftlink_memory::PinningLimits;
use weftlink_transport::settings::{parse_bytes, parse_switch};
use weftlink_transport::{
    Backend, CostLine, Device, ErrorKind, MAX_DEVICES, Options, Ports, Transport, Usage,
    check_listed_devices, choose_devices,
};

use crate::endpoint::{GpuDirect, RailSettings};
use crate::tuning_file::tuned;
use crate::{Endpoint, Environment, Error, Result};

/// The backends that a process uses, and the secret that its peers must know.
#[derive(Clone)]
pub struct Domain {
    backends: Vec<Arc<dyn Backend>>,
    /// The user named them, so none may be left out.
    chosen_by_name: bool,
    /// Those that the user did not name.
    others: Vec<Arc<dyn Backend>>,
    secret: Option<Secret>,
    environment: Option<Arc<dyn Environment>>,
}

/// A device that an endpoint can be opened on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Offer {
    /// The name of its backend.
    pub backend: String,
    /// The device.
    pub device: Device,
    /// The cost of its messages.
    pub cost: CostLine,
}

/// A backend's name, and a transport on each of some of its devices.
type OpenBackend = (String, Vec<(Device, Box<dyn Transport>)>);

impl Domain {
    /// Uses those of `known` that `names` lists, separated by commas. With no names, it uses all
    /// that work here and are [wanted by default](Backend::is_wanted_by_default).
    ///
    /// With no secret, each endpoint makes its own, and gives it to those that it meets through a
    /// [`Listener`](crate::Listener).
    ///
    /// # Errors
    /// [`Error::UnknownBackend`].
    pub fn new(
        known: &[Arc<dyn Backend>],
        names: Option<&str>,
        secret: impl Into<Option<Secret>>,
    ) -> Result<Self> {
        let backends = Self::choose(known, names)?;
        let mut others = known.to_vec();
        others.retain(|other| backends.iter().all(|backend| !Arc::ptr_eq(backend, other)));
        Ok(Self {
            backends,
            chosen_by_name: names.is_some(),
            others,
            secret: secret.into(),
            environment: None,
        })
    }

    /// Has its endpoints run in a simulation.
    pub fn simulated(self, environment: Arc<dyn Environment>) -> Self {
        Self { environment: Some(environment), ..self }
    }

    /// The backends that [`new`](Self::new) would consider.
    ///
    /// # Errors
    /// [`Error::UnknownBackend`].
    pub fn choose(
        known: &[Arc<dyn Backend>],
        names: Option<&str>,
    ) -> Result<Vec<Arc<dyn Backend>>> {
        let Some(names) = names else { return Ok(known.to_vec()) };
        let is = |backend: &Arc<dyn Backend>, name: &str| backend.name().eq_ignore_ascii_case(name);
        let names = names.split(',').map(str::trim);
        if let Some(name) = names.clone().find(|name| !known.iter().any(|b| is(b, name))) {
            let known = known.iter().map(|backend| backend.name().to_owned()).collect();
            return Err(Error::UnknownBackend { name: name.to_owned(), known });
        }
        Ok(known.iter().filter(|b| names.clone().any(|name| is(b, name))).cloned().collect())
    }

    /// Opens an endpoint on the devices of its backends.
    ///
    /// # Errors
    /// [`Error::BackendUnavailable`] for a backend that was named or has a malformed setting, or if
    /// none works. [`Error::System`] if `WEFTLINK_DEVICES` lists only devices that do not exist.
    /// [`Error::Setting`].
    pub fn open(&self, options: &Options) -> Result<Endpoint> {
        let options = &tuned(options)?;
        self.endpoint_on(self.open_backends(options)?, options)
    }

    /// The devices that [`open`](Self::open) would use, each of which it tries. Those of the
    /// backend with the lowest latency come first.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn offers(&self, options: &Options) -> Result<Vec<Offer>> {
        let options = &tuned(options)?;
        // So that a malformed setting shows now.
        self.endpoint_on(Vec::new(), options)?;
        let offers_of = |(backend, opened): OpenBackend| {
            Vec::from_iter(opened.into_iter().map(|(device, transport)| Offer {
                backend: backend.clone(),
                device,
                cost: transport.attributes().message_cost,
            }))
        };
        let mut offers = Vec::from_iter(self.open_backends(options)?.into_iter().map(offers_of));
        offers.sort_by(|a, b| a[0].cost.fixed_ns.total_cmp(&b[0].cost.fixed_ns));
        Ok(offers.concat())
    }

    /// Opens an endpoint on just these devices. Those of one backend are rails, and the first of
    /// them is preferred.
    ///
    /// # Errors
    /// [`Error::UnknownBackend`], [`Error::BackendUnavailable`] if none of a backend's devices
    /// opens, or [`Error::Setting`].
    pub fn open_on(&self, offers: &[Offer], options: &Options) -> Result<Endpoint> {
        let (options, mut transports) = (&tuned(options)?, Vec::<OpenBackend>::new());
        for Offer { backend: name, .. } in offers {
            if transports.iter().any(|(opened, _)| opened == name) {
                continue;
            }
            let backend = Self::choose(&self.backends, Some(name))?.remove(0);
            let its_own = offers.iter().filter(|offer| offer.backend == *name);
            let devices = its_own.map(|offer| offer.device.clone()).take(MAX_DEVICES).collect();
            let unavailable = |cause| Error::BackendUnavailable { name: name.clone(), cause };
            let rails = open_rails(&*backend, devices, options).map_err(unavailable)?;
            transports.push((name.clone(), rails));
        }
        self.endpoint_on(transports, options)
    }

    fn endpoint_on(&self, backends: Vec<OpenBackend>, options: &Options) -> Result<Endpoint> {
        let rail_settings = RailSettings::read(&options.settings)?;
        let gpu_direct = GpuDirect::read(&options.settings)?;
        let pinning = PinningLimits::read(&options.settings)?;
        let ports = Ports::read(&options.settings)?;
        weftlink_tracing::start(options.settings.parse(
            "WEFTLINK_LTTNG",
            "on or off",
            parse_switch,
        )?);
        let by_name = |(backend, opened): OpenBackend| {
            (backend, opened.into_iter().map(|(device, it)| (device.name, it)).collect())
        };
        let backends = backends.into_iter().map(by_name).collect();
        let (secret, environment) = (self.secret.clone(), self.environment.clone());
        let mut endpoint = Endpoint::new(
            backends,
            secret,
            rail_settings,
            pinning,
            gpu_direct,
            ports,
            environment,
        )?;
        endpoint.config_mut().shortest_pulled = options.settings.parse(
            "WEFTLINK_SHM_READ_FROM",
            "a size, such as 1MiB",
            parse_bytes,
        )?;
        Ok(endpoint)
    }

    fn open_backends(&self, options: &Options) -> Result<Vec<OpenBackend>> {
        let (mut transports, mut devices, mut left_out) = (Vec::new(), Vec::new(), None);
        let is_wanted = |backend: &&Arc<dyn Backend>| backend.is_wanted_by_default(options);
        // With nothing else to use, a slow start is better than none.
        let take_all = self.chosen_by_name || !self.backends.iter().any(|b| is_wanted(&b));
        // Unless told otherwise, a job on one host listens on nothing that another host can reach.
        let is_confined = options.is_on_one_host
            && !self.chosen_by_name
            && self.backends.iter().any(|it| is_wanted(&it) && !it.is_open_to_other_hosts());
        let (unneeded, wanted): (Vec<_>, Vec<_>) = (self.backends.iter())
            .filter(|backend| take_all || is_wanted(backend))
            .partition(|backend| is_confined && backend.is_open_to_other_hosts());
        for backend in wanted {
            let name = backend.name().to_owned();
            let opened = backend.devices(options).and_then(|mut found| {
                devices.extend_from_slice(&found);
                found.retain(|device| !(is_confined && device.usage == Usage::IfListed));
                open_rails(&**backend, choose_devices(found, &options.settings)?, options)
            });
            match opened {
                Ok(rails) => transports.push((name, rails)),
                Err(cause) if self.chosen_by_name || cause.kind() == ErrorKind::Invalid => {
                    return Err(Error::BackendUnavailable { name, cause });
                }
                Err(cause) => {
                    left_out.get_or_insert(Error::BackendUnavailable { name, cause });
                }
            }
        }
        if let Some(error) = left_out.filter(|_| transports.is_empty()) {
            return Err(error);
        }
        let check = |devices: &[Device]| check_listed_devices(devices, &options.settings);
        if check(&devices).is_err() {
            // The list may be meant for a backend that is left out.
            let others = self.others.iter().filter(is_wanted).chain(unneeded);
            devices.extend(others.flat_map(|backend| backend.devices(options).unwrap_or_default()));
            check(&devices)?;
        }
        Ok(transports)
    }
}

/// Opens a transport on each device that allows it, and fails if none does.
fn open_rails(
    backend: &dyn Backend,
    devices: Vec<Device>,
    options: &Options,
) -> weftlink_transport::Result<Vec<(Device, Box<dyn Transport>)>> {
    let (mut opened, mut failures) = (Vec::new(), Vec::new());
    for device in devices {
        match backend.open(&device, options) {
            Ok(transport) => opened.push((device, transport)),
            Err(cause) => failures.push((device.name, cause)),
        }
    }
    if opened.is_empty() {
        return Err(failures.swap_remove(0).1);
    }
    for (device, cause) in failures {
        log::warn!("{device} is left out: {cause}");
    }
    Ok(opened)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails to open, so the error names the first backend that was tried.
    struct Absent(&'static str);

    impl Backend for Absent {
        fn name(&self) -> &str {
            self.0
        }

        fn is_wanted_by_default(&self, _: &Options) -> bool {
            self.0 != "slow"
        }

        fn is_open_to_other_hosts(&self) -> bool {
            self.0 == "fabric"
        }

        fn devices(&self, _: &Options) -> weftlink_transport::Result<Vec<Device>> {
            Ok(vec![Device::new("absent0", "")])
        }

        fn open(&self, _: &Device, _: &Options) -> weftlink_transport::Result<Box<dyn Transport>> {
            Err(weftlink_transport::Error::new(ErrorKind::Unavailable, "absent"))
        }
    }

    fn first_tried(known: &[Arc<dyn Backend>], names: Option<&str>, options: &Options) -> String {
        match Domain::new(known, names, Secret::random().unwrap()).unwrap().open(options).err() {
            Some(Error::BackendUnavailable { name, .. }) => name,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn on_one_host_a_fabric_opens_only_by_name_or_for_lack_of_another() {
        let known: [Arc<dyn Backend>; 2] = [Arc::new(Absent("fabric")), Arc::new(Absent("quick"))];
        let mut options = Options::default();
        assert_eq!(first_tried(&known, None, &options), "fabric");
        options.is_on_one_host = true;
        assert_eq!(first_tried(&known, None, &options), "quick");
        assert_eq!(first_tried(&known, Some("fabric,quick"), &options), "fabric");
        assert_eq!(first_tried(&known[..1], None, &options), "fabric");
    }

    #[test]
    fn an_unwanted_backend_opens_only_by_name_or_for_lack_of_another() {
        let known: [Arc<dyn Backend>; 2] = [Arc::new(Absent("slow")), Arc::new(Absent("quick"))];
        for (known, names, expected) in [
            (&known[..], None, "quick"),
            (&known, Some("slow,quick"), "slow"),
            (&known[..1], None, "slow"),
        ] {
            assert_eq!(first_tried(known, names, &Options::default()), expected);
        }
    }
}
