//! Loading liburma, and telling its releases apart.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use weftlink_transport::{Error, ErrorKind, Result};

use super::abi::*;
use super::device::Listing;

macro_rules! calls {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Calls {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Calls {
            /// Fails with the name of a function that is missing.
            ///
            /// # Safety
            /// The library is liburma, and stays loaded.
            unsafe fn find(library: &libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the caller's promise.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .or(Err(stringify!($name)))?,
                )*})
            }
        }
    };
}

calls! {
    urma_init(*mut InitAttr) -> c_int;
    urma_get_device_list(*mut c_int) -> *mut *mut Device;
    urma_free_device_list(*mut *mut Device);
    urma_query_device(*mut Device, *mut c_void) -> c_int;
    urma_get_eid_list(*mut Device, *mut u32) -> *mut EidInfo;
    urma_free_eid_list(*mut EidInfo);
    urma_create_context(*mut Device, u32) -> *mut Context;
    urma_delete_context(*mut Context) -> c_int;
    urma_user_ctl(*mut Context, *mut UserCtl, *mut UserCtl) -> c_int;
    urma_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    urma_ack_async_event(*mut AsyncEvent);
    urma_create_jfce(*mut Context) -> *mut Jfce;
    urma_delete_jfce(*mut Jfce) -> c_int;
    urma_create_jfc(*mut Context, *mut JfcCfg) -> *mut Jfc;
    urma_delete_jfc(*mut Jfc) -> c_int;
    urma_poll_jfc(*mut Jfc, c_int, *mut Cr) -> c_int;
    urma_rearm_jfc(*mut Jfc, bool) -> c_int;
    urma_wait_jfc(*mut Jfce, u32, c_int, *mut *mut Jfc) -> c_int;
    urma_ack_jfc(*mut *mut Jfc, *mut u32, u32);
    urma_create_jfr(*mut Context, *mut JfrCfg) -> *mut Jfr;
    urma_delete_jfr(*mut Jfr) -> c_int;
    urma_post_jfr_wr(*mut Jfr, *mut JfrWr, *mut *mut JfrWr) -> c_int;
    urma_create_jetty(*mut Context, *mut JettyCfg) -> *mut Jetty;
    urma_modify_jetty(*mut Jetty, *mut JettyAttr) -> c_int;
    urma_flush_jetty(*mut Jetty, c_int, *mut Cr) -> c_int;
    urma_delete_jetty(*mut Jetty) -> c_int;
    urma_post_jetty_send_wr(*mut Jetty, *mut JfsWr, *mut *mut JfsWr) -> c_int;
    urma_import_jetty(*mut Context, *mut c_void, *mut u32) -> *mut TargetJetty;
    urma_unimport_jetty(*mut TargetJetty) -> c_int;
    urma_bind_jetty(*mut Jetty, *mut TargetJetty) -> c_int;
    urma_unbind_jetty(*mut Jetty) -> c_int;
    urma_register_seg(*mut Context, *mut SegCfg) -> *mut TargetSeg;
    urma_unregister_seg(*mut TargetSeg) -> c_int;
    urma_import_seg(*mut Context, *mut Seg, *mut u32, u64, u32) -> *mut TargetSeg;
    urma_unimport_seg(*mut TargetSeg) -> c_int;
}

/// The soname and `URMA_API_VERSION` are the same in all of these, but the layouts are not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Release {
    #[default]
    V25,
    B081,
    Commit00cc,
}

impl Release {
    fn of(exports: impl Fn(&str) -> bool) -> Option<Self> {
        // The 24.12 LTS lacks the first, and would take local memory for remotely writable.
        match ["urma_register_sysfs_dev", "urma_alloc_jfc", "urma_get_rjetty"].map(exports) {
            [true, false, false] => Some(Self::V25),
            [true, true, false] => Some(Self::B081),
            [true, true, true] => Some(Self::Commit00cc),
            _ => None,
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::V25 => "v25.12.0",
            Self::B081 => "v25.12.0.B081",
            Self::Commit00cc => "00cc16f1",
        })
    }
}

pub(crate) struct Library {
    pub(super) calls: Calls,
    pub(crate) release: Release,
    pub(crate) is_stand_in: bool,
    devices: Mutex<Listing>,
}

impl Library {
    /// Loads and initialises the library, once. It is never unloaded, for its providers point
    /// into it.
    pub(crate) fn load(name: &str) -> Result<&'static Self> {
        static LOADED: Mutex<BTreeMap<String, &'static Library>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = loaded.get(name) {
            return Ok(library);
        }
        let library = Self::open(name).map_err(|why| Error::new(ErrorKind::Unavailable, why))?;
        Ok(loaded.entry(name.to_owned()).or_insert(Box::leak(Box::new(library))))
    }

    fn open(name: &str) -> Result<Self, String> {
        const REMEDY: &str = "install UMDK (on openEuler, umdk-urma-lib), or give the path of \
                              liburma.so.0 in WEFTLINK_URMA_LIBRARY";
        // SAFETY: the user vouches for the library that is named.
        let library = unsafe { libloading::Library::new(name) }
            .map_err(|cause| format!("cannot load liburma: {cause}; {REMEDY}"))?;
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: the address is not used.
        let exports = |name: &str| unsafe { library.get::<*mut c_void>(name.as_bytes()) }.is_ok();
        if !exports("urma_init") {
            return Err(format!("{name} is not liburma, for it lacks urma_init; {REMEDY}"));
        }
        let unsupported = |detail: &str| {
            format!(
                "{name} is of an unsupported release of UMDK ({detail}); install {}, {} or {}",
                Release::V25,
                Release::B081,
                Release::Commit00cc
            )
        };
        let release = Release::of(exports).ok_or_else(|| unsupported("such as the 24.12 LTS"))?;
        // SAFETY: it is liburma, and is never dropped.
        let calls = unsafe { Calls::find(&library) }
            .map_err(|missing| unsupported(&format!("it lacks {missing}")))?;
        // SAFETY: zeros ask for the defaults. Another part of the program may have come first.
        match unsafe { (calls.urma_init)(&mut InitAttr::default()) } {
            0 | libc::EEXIST => {}
            status => {
                return Err(format!(
                    "liburma found no provider (urma_init gave {status}); install \
                     urma/liburma-udma.so beside it, as an executable file"
                ));
            }
        }
        let is_stand_in = exports("weftlink_stand_in");
        Ok(Self { calls, release, is_stand_in, devices: Mutex::default() })
    }

    /// Listing devices frees those that have gone, and a query writes to what threads share.
    pub(super) fn lock_devices(&self) -> MutexGuard<'_, Listing> {
        self.devices.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
