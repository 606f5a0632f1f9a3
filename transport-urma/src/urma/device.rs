//! Listing devices, and what they say about themselves.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::sync::MutexGuard;

use bytemuck::{Pod, Zeroable};
use weftlink_transport::{Error, ErrorKind, Result};

use super::abi;
use super::library::{Library, Release};

/// A device's address on the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Eid(pub(crate) [u8; 16]);

impl fmt::Display for Eid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(formatter)
    }
}

/// A device's attributes, in one form for all releases. What a release lacks is zero.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    pub(crate) release: Release,
    pub(crate) name: String,
    /// Its file in `/dev`.
    pub(crate) path: PathBuf,
    pub(crate) was_queried: bool,
    pub(crate) cap: abi::DeviceCap,
    /// The types of transport path of RM, and of RC.
    pub(crate) path_types: [u32; 2],
    pub(crate) priorities: [abi::SlInfo; 16],
    pub(crate) ports: Vec<abi::PortAttr>,
    pub(crate) eids: Vec<(u32, Eid)>,
}

impl Facts {
    /// UMDK itself goes by the name.
    pub(crate) fn is_bonding(&self) -> bool {
        self.name.starts_with("bonding")
    }

    pub(crate) fn active_ports(&self) -> impl Iterator<Item = usize> {
        (0..self.ports.len()).filter(|&port| {
            matches!(self.ports[port].state, abi::PORT_ACTIVE | abi::PORT_ACTIVE_DEFER)
        })
    }
}

/// A newer library writes more than an older header declares.
#[repr(C)]
union DeviceAttr {
    v25: abi::DeviceAttrV25,
    b081: abi::DeviceAttrB081,
    commit_00cc: abi::DeviceAttr00cc,
    room: [u64; 1024],
}

/// The library's devices. Listing them again frees those that have gone, even if a context still
/// points to one. So the list stays as it is while there is a context.
#[derive(Default)]
pub(super) struct Listing {
    devices: Vec<*mut abi::Device>,
    pub(super) contexts: usize,
}

// SAFETY: the library ties no device to a thread.
unsafe impl Send for Listing {}

impl Listing {
    pub(super) fn find(&self, name: &str) -> Result<*mut abi::Device> {
        // SAFETY: the library keeps the devices until it lists them again.
        let is_named = |device: &*mut abi::Device| text(unsafe { &(**device).name }) == name;
        self.devices.iter().copied().find(is_named).ok_or_else(|| {
            let cause = format_args!("there is no URMA device {name}; see `urma_admin show`");
            Error::new(ErrorKind::Unavailable, cause)
        })
    }
}

fn text(bytes: &[c_char]) -> String {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(bytes)).unwrap_or_default();
    text.to_string_lossy().into_owned()
}

impl Library {
    pub(crate) fn devices(&self) -> Result<Vec<Facts>> {
        // SAFETY: the listing is locked.
        Ok(self.listing()?.devices.iter().map(|&device| unsafe { self.query(device) }).collect())
    }

    pub(crate) fn device(&self, name: &str) -> Result<Facts> {
        let listing = self.listing()?;
        // SAFETY: the listing is locked.
        Ok(unsafe { self.query(listing.find(name)?) })
    }

    pub(super) fn listing(&self) -> Result<MutexGuard<'_, Listing>> {
        let (mut listing, mut count) = (self.lock_devices(), 0);
        if listing.contexts == 0 {
            listing.devices.clear();
            // SAFETY: the list has that many entries, and freeing it leaves the devices alone.
            unsafe {
                let list = (self.calls.urma_get_device_list)(&mut count);
                if !list.is_null() {
                    listing.devices.extend(std::slice::from_raw_parts(list, count as usize));
                    (self.calls.urma_free_device_list)(list);
                }
            }
        }
        if listing.devices.is_empty() {
            let cause = "liburma finds no device; load the kernel's ubcore, uburma and udma \
                         modules, and see `urma_admin show`";
            return Err(Error::new(ErrorKind::Unavailable, cause));
        }
        Ok(listing)
    }

    /// # Safety
    /// The device is in the listing, which is locked.
    unsafe fn query(&self, device: *mut abi::Device) -> Facts {
        let (mut facts, mut attr, mut count) = (Facts::default(), DeviceAttr { room: [0; _] }, 0);
        // SAFETY: the caller's promise. Every member of the union is made of numbers, and the list
        // has as many entries as the library says.
        unsafe {
            (facts.name, facts.path) = (text(&(*device).name), text(&(*device).path).into());
            facts.was_queried = (self.calls.urma_query_device)(device, (&raw mut attr).cast()) == 0;
            (facts.release, facts.cap) = (self.release, attr.v25.dev_cap);
            let (port_count, ports) = match self.release {
                Release::V25 => (attr.v25.port_cnt, attr.v25.port_attr),
                Release::B081 => {
                    facts.path_types = [attr.b081.rm_tp_cap, attr.b081.rc_tp_cap];
                    facts.priorities = attr.b081.priority_info;
                    (attr.b081.port_cnt, attr.b081.port_attr)
                }
                Release::Commit00cc => {
                    facts.path_types = [attr.commit_00cc.rm_tp_cap, attr.commit_00cc.rc_tp_cap];
                    facts.priorities = attr.commit_00cc.priority_info;
                    (attr.commit_00cc.port_cnt, attr.commit_00cc.port_attr)
                }
            };
            if self.release == Release::B081 && facts.is_bonding() {
                // Its provider refuses them, whatever the device says.
                facts.cap.atomic_feat = 0;
            }
            facts.ports = ports.into_iter().take(port_count.into()).collect();
            let list = (self.calls.urma_get_eid_list)(device, &mut count);
            if !list.is_null() {
                let entries = std::slice::from_raw_parts(list, count as usize).iter();
                facts.eids = entries.map(|entry| (entry.eid_index, Eid(entry.eid))).collect();
                (self.calls.urma_free_eid_list)(list);
            }
        }
        facts
    }
}
