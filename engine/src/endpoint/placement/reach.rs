//! Which GPUs a lane's NIC should be given memory of.

use std::os::fd::BorrowedFd;

use weftlink_memory::device::{Gpu, NicAbilities, Sysfs, Vendor, Way};
use weftlink_transport::settings::{SettingError, Settings, parse_switch};
use weftlink_transport::{Access, Capabilities, MemoryKind, Transport, unwind};

use crate::endpoint::Endpoint;
use crate::endpoint::lane::{LOOPBACK, Lane};

/// `WEFTLINK_GPU_DIRECT`: whether NICs are given device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub enum GpuDirect {
    /// Unless the IOMMU, the BAR or the distance speaks against it.
    #[default]
    Auto,
    /// Wherever the drivers agree.
    On,
    /// Never.
    Off,
}

impl GpuDirect {
    /// # Errors
    /// If the setting is malformed.
    pub fn read(settings: &Settings) -> Result<Self, SettingError> {
        let parse = |text: &str| match parse_switch(text) {
            Some(is_on) => Some(if is_on { Self::On } else { Self::Off }),
            None => text.eq_ignore_ascii_case("auto").then_some(Self::Auto),
        };
        Ok(settings.parse("WEFTLINK_GPU_DIRECT", "auto, on or off", parse)?.unwrap_or_default())
    }

    /// The device memory that the engine would give a transport.
    pub fn abilities(transport: &dyn Transport, vendor: Vendor) -> NicAbilities {
        let needed = Capabilities::REVOKE | Capabilities::ABORT;
        let takes = |kind| {
            transport.attributes().capabilities.contains(needed)
                && transport.remote_access(&kind).contains(Access::WRITE)
        };
        // SAFETY: the transport is asked only about the kind, and does not use the descriptor.
        let file = unsafe { BorrowedFd::borrow_raw(0) };
        let pointer =
            if vendor == Vendor::Cuda { MemoryKind::Cuda(0) } else { MemoryKind::Rocm(0) };
        NicAbilities {
            dma_buf: takes(MemoryKind::DmaBuf { file, offset: 0 }),
            peer_memory: takes(pointer),
        }
    }
}

#[derive(Default)]
pub(in crate::endpoint) struct Reach {
    /// The name of the lane's device.
    pub(super) device: String,
    setting: GpuDirect,
    /// Whether the host's layout suits each GPU that has been asked about.
    layouts: Vec<(Gpu, bool)>,
}

impl Reach {
    pub(in crate::endpoint) fn new(device: &str, setting: GpuDirect) -> Self {
        Self { device: device.to_owned(), setting, layouts: Vec::new() }
    }
}

impl Lane {
    /// Whether it is worth trying to register a GPU's memory. Whoever registers that explicitly
    /// has judged the layout for themselves.
    pub(super) fn could_reach(&mut self, gpu: Gpu, trusts_layout: bool) -> bool {
        let Reach { device, setting, layouts } = &mut self.reach;
        let NicAbilities { dma_buf, peer_memory } =
            GpuDirect::abilities(&*self.transport, gpu.info().vendor);
        if *setting == GpuDirect::Off || !(dma_buf || peer_memory) {
            return false;
        } else if trusts_layout || *setting == GpuDirect::On {
            return true;
        } else if let Some(&(_, suits)) = layouts.iter().find(|(known, _)| *known == gpu) {
            return suits;
        }
        let obstacles = Sysfs::default().layout_obstacles(gpu.info(), device);
        for obstacle in &obstacles {
            unwind::contain(|| {
                log::info!("between {gpu:?} and {device}, memory is {}: {obstacle}", Way::Staged)
            });
        }
        layouts.push((gpu, obstacles.is_empty()));
        obstacles.is_empty()
    }
}

impl Endpoint {
    /// Whether the drivers let one of its NICs reach the registered memory of this vendor's GPUs.
    /// If not, that is staged. It starts the vendor's runtime.
    pub fn moves_device_memory_directly(&self, vendor: Vendor) -> bool {
        let gpus = vendor.gpus().unwrap_or_default();
        let lanes = self.lanes[LOOPBACK + 1..].iter();
        lanes.filter(|lane| lane.reach.setting != GpuDirect::Off).any(|lane| {
            let nic = (&*lane.reach.device, GpuDirect::abilities(&*lane.transport, vendor));
            gpus.iter().any(|gpu| Sysfs::default().diagnose(gpu, nic, true).way != Way::Staged)
        })
    }
}
