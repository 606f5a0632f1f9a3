//! Whether a NIC can reach a GPU's memory, as far as sysfs and the drivers say.

use std::fmt;
use std::path::{Path, PathBuf};

use super::{GpuInfo, Vendor};

/// Without a resizable BAR, this is all that other devices see of a GPU.
const SMALL_BAR: u64 = 256 << 20;

/// How device memory reaches a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Way {
    /// The NIC is given a dma-buf.
    DmaBuf,
    /// The NIC is given the pointer, which a kernel module resolves.
    PeerMemory,
    /// The bytes are copied through pinned host memory.
    Staged,
}

/// What a NIC's backend says that it can register.
#[derive(Clone, Copy, Debug)]
pub struct NicAbilities {
    /// A dma-buf.
    pub dma_buf: bool,
    /// A device pointer, given a peer-memory module.
    pub peer_memory: bool,
}

/// Something that stands in the way of a direct path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// The backend takes no device memory.
    Backend,
    /// The GPU's driver exports no dma-buf.
    GpuLacksDmaBuf(Vendor),
    /// The NIC's driver imports no dma-buf.
    NicLacksDmaBuf,
    /// No peer-memory module is loaded.
    NoModule(Vendor),
    /// An IOMMU translates the addresses of the device with this PCI address.
    Iommu(String),
    /// The GPU's largest BAR has only this many bytes.
    SmallBar(u64),
    /// The GPU and the NIC lie under these two root complexes.
    Distance(String, String),
}

/// The way between one GPU and one NIC, and what rules out the better ones.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The way that is taken.
    pub way: Way,
    /// It is empty only for [`Way::DmaBuf`].
    pub obstacles: Vec<Obstacle>,
}

/// The kernel's description of a host.
#[derive(Clone, Debug)]
pub struct Sysfs(PathBuf);

impl Default for Sysfs {
    fn default() -> Self {
        Self::at("/sys")
    }
}

fn read(folder: &Path, name: &str) -> Option<String> {
    Some(std::fs::read_to_string(folder.join(name)).ok()?.trim().to_owned())
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The nearest folder above a device with a name such as `pci0000:3a`.
fn root_complex(device: &Path) -> Option<String> {
    device.ancestors().map(name_of).find(|name| name.starts_with("pci") && name.contains(':'))
}

impl Sysfs {
    /// The tree under `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    /// The vendors that have a GPU on the PCI bus, whether or not a runtime is installed.
    pub fn vendors(&self) -> Vec<Vendor> {
        let devices = std::fs::read_dir(self.0.join("bus/pci/devices")).into_iter().flatten();
        let vendor_of = |device: std::fs::DirEntry| {
            let number = |name| hex(&read(&device.path(), name)?);
            // A display controller, or an accelerator.
            matches!(number("class")? >> 16, 0x03 | 0x12).then(|| number("vendor"))?
        };
        let ids: Vec<_> = devices.flatten().filter_map(vendor_of).collect();
        let id = |vendor: &Vendor| if *vendor == Vendor::Cuda { 0x10de } else { 0x1002 };
        Vendor::ALL.into_iter().filter(|vendor| ids.contains(&id(vendor))).collect()
    }

    /// `nic` is a device's name in `WEFTLINK_DEVICES`. With `trusts_layout`, the IOMMU, the BAR and
    /// the distance are not held against a direct path.
    pub fn diagnose(
        &self,
        gpu: &GpuInfo,
        (nic, abilities): (&str, NicAbilities),
        trusts_layout: bool,
    ) -> Diagnosis {
        if !abilities.dma_buf && !abilities.peer_memory {
            return Diagnosis { way: Way::Staged, obstacles: vec![Obstacle::Backend] };
        }
        let mut obstacles = Vec::new();
        obstacles.extend((!gpu.has_dma_buf).then_some(Obstacle::GpuLacksDmaBuf(gpu.vendor)));
        obstacles.extend((!abilities.dma_buf).then_some(Obstacle::NicLacksDmaBuf));
        let way = if obstacles.is_empty() {
            Way::DmaBuf
        } else if !abilities.peer_memory {
            Way::Staged
        } else if self.has_module(gpu.vendor) {
            Way::PeerMemory
        } else {
            obstacles.push(Obstacle::NoModule(gpu.vendor));
            Way::Staged
        };
        let layout = if trusts_layout { Vec::new() } else { self.layout_obstacles(gpu, nic) };
        let way = if layout.is_empty() { way } else { Way::Staged };
        obstacles.extend(layout);
        Diagnosis { way, obstacles }
    }

    /// What the host's layout holds against a direct path. What cannot be read is no obstacle.
    pub fn layout_obstacles(&self, gpu: &GpuInfo, nic: &str) -> Vec<Obstacle> {
        let gpu = self.0.join("bus/pci/devices").join(&gpu.pci_address).canonicalize().ok();
        let nic = self.pci_device_of(nic);
        let mut obstacles = Vec::new();
        for device in gpu.iter().chain(&nic) {
            if read(device, "iommu_group/type").is_some_and(|kind| kind.starts_with("DMA")) {
                obstacles.push(Obstacle::Iommu(name_of(device)));
            }
        }
        let bar = gpu.as_deref().and_then(largest_bar);
        obstacles.extend(bar.filter(|&len| len <= SMALL_BAR).map(Obstacle::SmallBar));
        if let [Some(gpu), Some(nic)] = [gpu, nic].map(|device| root_complex(&device?))
            && gpu != nic
        {
            obstacles.push(Obstacle::Distance(gpu, nic));
        }
        obstacles
    }

    /// The PCI function behind a NIC, which may be a subfunction's parent.
    fn pci_device_of(&self, nic: &str) -> Option<PathBuf> {
        let name = nic.split(':').next()?;
        let link = |class| self.0.join("class").join(class).join(name).join("device");
        let device = ["infiniband", "net"].into_iter().find_map(|c| link(c).canonicalize().ok())?;
        device.ancestors().find(|folder| folder.join("resource").is_file()).map(Path::to_owned)
    }

    fn has_module(&self, vendor: Vendor) -> bool {
        let (clients, modules): (&[_], &[_]) = match vendor {
            Vendor::Cuda => (&["nv_mem", "nv_mem_nc"], &["nvidia_peermem", "nv_peer_mem"]),
            Vendor::Rocm => (&["amdkfd"], &["amdp2p"]),
        };
        let has = |folder: &str, names: &[&str]| {
            names.iter().any(|name| self.0.join(folder).join(name).is_dir())
        };
        has("module", modules)
            || ["kernel/mm/memory_peers", "kernel/memory_peers", "memory_peers"]
                .into_iter()
                .any(|folder| has(folder, clients))
    }
}

/// Each of the first six lines is a BAR's first address, its last, and flags.
fn largest_bar(device: &Path) -> Option<u64> {
    let len = |line: &str| {
        let mut numbers = line.split_whitespace().map(hex);
        let (first, last) = (numbers.next()??, numbers.next()??);
        (last > first).then(|| (last - first).saturating_add(1))
    };
    read(device, "resource")?.lines().take(6).filter_map(len).max()
}

impl fmt::Display for Way {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::DmaBuf => "direct, by dma-buf",
            Self::PeerMemory => "direct, by the peer-memory module",
            Self::Staged => "staged through the host",
        })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backend => write!(out, "this backend takes no device memory"),
            Self::GpuLacksDmaBuf(Vendor::Cuda) => write!(
                out,
                "the GPU exports no dma-buf; that takes NVIDIA's open kernel modules and CUDA 11.7"
            ),
            Self::GpuLacksDmaBuf(Vendor::Rocm) => write!(
                out,
                "the GPU exports no dma-buf; that takes ROCm 6 and a kernel with CONFIG_PCI_P2PDMA"
            ),
            Self::NicLacksDmaBuf => write!(
                out,
                "the NIC imports no dma-buf; that takes Linux 5.12, and a driver that has it"
            ),
            Self::NoModule(Vendor::Cuda) => {
                write!(out, "no peer-memory module is loaded; run `modprobe nvidia-peermem`")
            }
            Self::NoModule(Vendor::Rocm) => write!(
                out,
                "no peer-memory module is loaded; install AMD's amdgpu driver after the NIC's"
            ),
            Self::Iommu(device) => {
                write!(out, "an IOMMU translates for {device}; boot with `iommu=pt`")
            }
            Self::SmallBar(len) => write!(
                out,
                "the GPU's BAR is only {} MiB; enable resizable BARs in the firmware",
                len >> 20
            ),
            Self::Distance(gpu, nic) => write!(
                out,
                "the GPU is under the PCIe root complex {gpu} and the NIC under {nic}; \
                 choose a nearer NIC with WEFTLINK_DEVICES"
            ),
        }
    }
}

#[cfg(test)]
mod tests;
