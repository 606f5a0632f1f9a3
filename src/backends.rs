//! The only place that links every backend.

use std::sync::Arc;

use weftlink_engine::{Domain, Result};
use weftlink_transport::Backend;

/// The backends that this build's features include, whether or not they work on this host.
pub fn backends() -> Vec<Arc<dyn Backend>> {
    vec![
        #[cfg(feature = "shm")]
        Arc::new(weftlink_transport_shm::Shm),
        #[cfg(feature = "tcp")]
        Arc::new(weftlink_transport_tcp::Tcp),
        // Before verbs, for libfabric may bring a newer libibverbs, and cannot use another.
        #[cfg(feature = "ofi")]
        Arc::new(weftlink_transport_ofi::Ofi),
        #[cfg(feature = "verbs")]
        Arc::new(weftlink_transport_verbs::Verbs),
        #[cfg(feature = "urma")]
        Arc::new(weftlink_transport_urma::Urma),
    ]
}

/// Those of [`backends`] that `names` lists, as `WEFTLINK_BACKEND` does.
///
/// # Errors
/// [`Error::UnknownBackend`](crate::Error::UnknownBackend).
#[doc(hidden)]
pub fn find_backends(names: &str) -> Result<Vec<Arc<dyn Backend>>> {
    Domain::choose(&backends(), Some(names))
}
