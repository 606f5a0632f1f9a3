//! Asking libfabric what it offers, and reading the answer.

use std::ffi::{CStr, CString};
use std::net::{IpAddr, Ipv4Addr};
use std::ptr::{self, NonNull};

use weftlink_transport::Result;

use super::devices::Card;
use super::library::{Library, text};
use super::{signals, sys};

/// Every operation has a context of the larger size.
const MODES: u64 = sys::FI_CONTEXT | sys::FI_CONTEXT2;
/// `Endpoint::register` honours these.
const REGISTRATION_MODES: u64 = sys::FI_MR_LOCAL
    | sys::FI_MR_VIRT_ADDR
    | sys::FI_MR_ALLOCATED
    | sys::FI_MR_PROV_KEY
    | sys::FI_MR_ENDPOINT;

/// An owned `fi_info`: one provider on one domain.
pub(super) struct Offer {
    pub(super) library: &'static Library,
    info: NonNull<sys::fi_info>,
}

/// What to ask for.
#[derive(Clone, Copy)]
pub(super) struct Query<'a> {
    pub(super) capabilities: u64,
    pub(super) provider: Option<&'a str>,
    /// Only for providers that use IP: others would take it for a name of their own kind.
    pub(super) source: Option<IpAddr>,
}

impl Offer {
    /// The offers that match, in libfabric's order of preference.
    pub(super) fn all(library: &'static Library, query: Query<'_>) -> Result<Vec<Self>> {
        let Ok(provider) = query.provider.map(CString::new).transpose() else { return Ok(vec![]) };
        let hints = Self::hints(library, query.capabilities, provider.as_deref())?;
        let node = query.source.and_then(|ip| CString::new(ip.to_string()).ok());
        let (node, flags) =
            node.as_ref().map_or((ptr::null(), 0), |ip| (ip.as_ptr(), sys::FI_SOURCE));
        let mut first = ptr::null_mut();
        // SAFETY: the arguments outlive the call.
        let status = signals::preserved(|| unsafe {
            let (version, hints) = (library.interface(), hints.as_ptr());
            library.exports.fi_getinfo(version, node, ptr::null(), flags, hints, &mut first)
        });
        if status != -libc::ENODATA {
            library.check("list its providers", status as isize)?;
        }
        let mut offers = Vec::new();
        while let Some(mut info) = NonNull::new(first) {
            // SAFETY: the list is ours, and each entry can be freed alone once it is cut off.
            first = std::mem::take(unsafe { &mut info.as_mut().next });
            offers.push(Self { library, info });
        }
        Ok(offers)
    }

    fn hints(
        library: &'static Library,
        capabilities: u64,
        provider: Option<&CStr>,
    ) -> Result<Self> {
        // SAFETY: given null, it allocates a zeroed `fi_info` with all its attributes.
        let info = NonNull::new(unsafe { library.exports.fi_dupinfo(ptr::null()) });
        let mut info = info.ok_or_else(|| library.error("start", -libc::ENOMEM as isize))?;
        // SAFETY: all this was just allocated. `fi_freeinfo` frees the name.
        unsafe {
            let info = info.as_mut();
            (info.caps, info.mode) = (capabilities, MODES);
            (*info.ep_attr).type_ = sys::FI_EP_RDM;
            (*info.fabric_attr).prov_name =
                provider.map_or(ptr::null_mut(), |name| libc::strdup(name.as_ptr()));
            let domain = info.domain_attr;
            (*domain).mr_mode = REGISTRATION_MODES as _;
            (*domain).threading = sys::FI_THREAD_DOMAIN;
            (*domain).resource_mgmt = sys::FI_RM_ENABLED;
            // A provider's own thread would compete with the rank for its core.
            let progress = domain.byte_add(sys::DATA_PROGRESS_OFFSET as usize);
            progress.cast::<sys::fi_progress>().write(sys::FI_PROGRESS_MANUAL);
        }
        Ok(Self { library, info })
    }

    pub(super) fn as_ptr(&self) -> *mut sys::fi_info {
        self.info.as_ptr()
    }

    pub(super) fn info(&self) -> &sys::fi_info {
        // SAFETY: it lives until this is dropped.
        unsafe { self.info.as_ref() }
    }

    pub(super) fn domain(&self) -> &sys::fi_domain_attr {
        // SAFETY: an `fi_info` from libfabric has all its attributes.
        unsafe { &*self.info().domain_attr }
    }

    pub(super) fn endpoint(&self) -> &sys::fi_ep_attr {
        // SAFETY: as above.
        unsafe { &*self.info().ep_attr }
    }

    pub(super) fn transmit(&self) -> &sys::fi_tx_attr {
        // SAFETY: as above.
        unsafe { &*self.info().tx_attr }
    }

    pub(super) fn receive(&self) -> &sys::fi_rx_attr {
        // SAFETY: as above.
        unsafe { &*self.info().rx_attr }
    }

    /// Such as `efa`, or `tcp;ofi_rxm` for one that is layered over another.
    pub(super) fn provider(&self) -> String {
        // SAFETY: as above, and names are C strings.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    pub(super) fn fabric_name(&self) -> String {
        // SAFETY: as above.
        unsafe { text((*self.info().fabric_attr).name) }
    }

    pub(super) fn domain_name(&self) -> String {
        // SAFETY: as above.
        unsafe { text(self.domain().name) }
    }

    pub(super) fn needs(&self, registration_mode: u64) -> bool {
        self.domain().mr_mode as u64 & registration_mode != 0
    }

    pub(super) fn card(&self) -> Card {
        // SAFETY: each pointer is null or valid, and the type of a bus says what its union holds.
        unsafe {
            let Some(nic) = self.info().nic.as_ref() else { return Card::default() };
            let bus = nic.bus_attr.as_ref().filter(|bus| bus.bus_type == sys::FI_BUS_PCI);
            let link = nic.link_attr.as_ref();
            Card {
                name: nic.device_attr.as_ref().map(|device| text(device.name)).unwrap_or_default(),
                pci_address: bus.map(|bus| bus.attr.pci).map(|pci| {
                    let sys::fi_pci_attr { domain_id, bus_id, device_id, function_id } = pci;
                    format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
                }),
                megabits: link.map(|link| (link.speed / 1_000_000) as u32).filter(|&it| it > 0),
                is_down: link.is_some_and(|link| link.state == sys::FI_LINK_DOWN),
            }
        }
    }

    fn uses_ip(&self) -> bool {
        let format = self.info().addr_format;
        [sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6].contains(&format)
    }

    /// Where its endpoints would listen.
    pub(super) fn source_ip(&self) -> Option<IpAddr> {
        let (address, len) = (self.info().src_addr, self.info().src_addrlen);
        if !self.uses_ip() || address.is_null() || len < size_of::<libc::sockaddr_in>() {
            return None;
        }
        // SAFETY: it is a socket address of `len` bytes.
        unsafe {
            let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
            match v4.sin_family.into() {
                libc::AF_INET => Some(Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr)).into()),
                libc::AF_INET6 if len >= size_of::<libc::sockaddr_in6>() => Some(
                    address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into(),
                ),
                _ => None,
            }
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it is ours, and links to no other.
        unsafe { self.library.exports.fi_freeinfo(self.as_ptr()) };
    }
}
