//! Which backends there are, and whether they work here.

use std::sync::Arc;

use weftlink::transport::{self, Backend, Device, Options};

use crate::error::{Error, Result};

/// Every backend that a build can have. Each has a feature of its name.
pub(crate) const FEATURES: [&str; 5] = ["shm", "tcp", "verbs", "urma", "ofi"];

/// The backends that this build does not have.
pub(crate) fn left_out() -> impl Iterator<Item = &'static str> {
    FEATURES.into_iter().filter(|name| weftlink::find_backends(name).is_err())
}

pub(crate) fn why_left_out(name: &str) -> String {
    format!("this build leaves it out; build weftlink-cli with `--features {name}`")
}

/// The backends that `names` lists, separated by commas.
pub(crate) fn find(names: &str) -> Result<Vec<Arc<dyn Backend>>> {
    weftlink::find_backends(names).map_err(|error| {
        let feature = match &error {
            weftlink::Error::UnknownBackend { name, .. } => {
                FEATURES.into_iter().find(|feature| feature.eq_ignore_ascii_case(name))
            }
            _ => None,
        };
        feature.map_or(error.into(), |name| Error::LeftOut { name })
    })
}

/// Reads the value of `--backend`.
pub(crate) fn parse_backend(names: &str) -> Result<String> {
    Ok(find(names)?.iter().map(|backend| backend.name()).collect::<Vec<_>>().join(","))
}

/// The backend's devices, if it can also be opened.
pub(crate) fn probe(backend: &dyn Backend, options: &Options) -> transport::Result<Vec<Device>> {
    let devices = backend.devices(options)?;
    backend.open_preferred(options)?;
    Ok(devices)
}
