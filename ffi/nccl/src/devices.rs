//! NCCL's devices: each is one of Weftlink's, or several that are used as rails.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use weftlink_engine::Offer;

use crate::abi::{
    MAX_NET_SIZE, MembersV12, NCCL_NET_DEVICE_HOST, NCCL_NET_DEVICE_INVALID_VERSION,
    NCCL_NET_ID_UNDEF, NCCL_PTR_CUDA, NCCL_PTR_DMABUF, NCCL_PTR_HOST, PropertiesV12,
};
use crate::failure::{Failure, Result};
use crate::requests::MAX_GROUP;

const SHARED_MEMORY: &str = "shm";
const MAX_COMMS: c_int = 1 << 16;

pub(crate) struct Devices {
    /// Those of the fastest backend that leaves this host, or else shared memory.
    physical: Vec<(Offer, Hardware)>,
    /// For each of those, whether NCCL is invited to pass it a GPU's buffers.
    takes_gpu_memory: Vec<bool>,
    /// What every endpoint gets beside its own devices, for the peers on this host.
    shared_memory: Vec<Offer>,
    /// The members of each of NCCL's devices. The physical ones come first.
    members: Vec<Vec<usize>>,
}

/// What sysfs says of a device.
#[derive(Debug, Default, PartialEq)]
struct Hardware {
    pci_path: Option<PathBuf>,
    megabits: Option<c_int>,
    node_guid: Option<String>,
    port: c_int,
}

impl Hardware {
    fn read(sysfs: &Path, device: &str) -> Self {
        let (name, port) = device.split_once(':').unwrap_or((device, "1"));
        // libfabric names a domain after its device and its kind of endpoint.
        let name = name.strip_suffix("-rdm").unwrap_or(name);
        let port = port.parse().unwrap_or(1);
        let classes = ["infiniband", "ubcore", "cxi", "net"].into_iter();
        let mut folders = classes.map(|class| sysfs.join("class").join(class).join(name));
        let Some(folder) = folders.find(|folder| folder.exists()) else {
            return Self { port, ..Self::default() };
        };
        let text = |file: &str| std::fs::read_to_string(folder.join(file)).ok();
        let number = |file: &str| text(file)?.split_whitespace().next()?.parse::<f64>().ok();
        let gigabits = number(&format!("ports/{port}/rate"));
        let megabits = gigabits.map(|rate| rate * 1000.0).or_else(|| number("speed"));
        // A virtio device lies one level below its PCI function.
        let is_pci =
            |path: &&Path| path.join("subsystem").read_link().is_ok_and(|it| it.ends_with("pci"));
        let device = folder.join("device").canonicalize().unwrap_or_default();
        Self {
            pci_path: device.ancestors().take(2).find(is_pci).map(Path::to_owned),
            megabits: megabits.filter(|&speed| speed > 0.0).map(|speed| speed as c_int),
            node_guid: text("node_guid")
                .filter(|guid| guid.contains(|digit: char| digit > '0' && digit != ':')),
            port,
        }
    }
}

impl Devices {
    /// `offers` has the fastest backend's first.
    pub(crate) fn new(offers: Vec<Offer>, takes_gpu_memory: impl Fn(&Offer) -> bool) -> Self {
        let (mut shared_memory, mut chosen): (Vec<_>, Vec<_>) =
            offers.into_iter().partition(|offer| offer.backend == SHARED_MEMORY);
        match chosen.first().map(|first| first.backend.clone()) {
            Some(fastest) => chosen.retain(|offer| offer.backend == fastest),
            None => chosen = std::mem::take(&mut shared_memory),
        }
        let members = Vec::from_iter((0..chosen.len()).map(|index| vec![index]));
        let describe = |offer: Offer| {
            let hardware = Hardware::read(Path::new("/sys"), &offer.device.name);
            (offer, hardware)
        };
        let takes_gpu_memory = chosen.iter().map(takes_gpu_memory).collect();
        let physical = chosen.into_iter().map(describe).collect();
        Self { physical, takes_gpu_memory, shared_memory, members }
    }

    pub(crate) fn count(&self) -> usize {
        self.members.len()
    }

    fn members_of(&self, device: c_int) -> Result<&[usize]> {
        let members = usize::try_from(device).ok().and_then(|index| self.members.get(index));
        members.map(Vec::as_slice).ok_or_else(|| {
            Failure::argument(format_args!("there is no device {device}, of {}", self.count()))
        })
    }

    fn name_of(&self, members: &[usize]) -> String {
        Vec::from_iter(members.iter().map(|&it| self.physical[it].0.device.name.as_str())).join("+")
    }

    /// Such as `verbs/mlx5_0:1+mlx5_1:1`.
    pub(crate) fn describe(&self, device: c_int) -> Result<String> {
        let members = self.members_of(device)?;
        Ok(format!("{}/{}", self.physical[members[0]].0.backend, self.name_of(members)))
    }

    /// What an endpoint on this device is opened on.
    pub(crate) fn offers(&self, device: c_int) -> Result<Vec<Offer>> {
        let own = self.members_of(device)?.iter().map(|&member| &self.physical[member].0);
        Ok(own.chain(&self.shared_memory).cloned().collect())
    }

    /// The device that has these physical ones as its rails. It is made if there is none.
    pub(crate) fn fuse(&mut self, devices: &[c_int]) -> Result<c_int> {
        let mut members = Vec::new();
        for &device in devices {
            match *self.members_of(device)? {
                [member] if !members.contains(&member) => members.push(member),
                _ => {
                    let cause = format_args!("device {device} is virtual, or is listed twice");
                    return Err(Failure::argument(cause));
                }
            }
        }
        let index = self.members.iter().position(|known| *known == members).unwrap_or_else(|| {
            log::info!("device {} is {}", self.count(), self.name_of(&members));
            self.members.push(members);
            self.count() - 1
        });
        Ok(index as c_int)
    }

    pub(crate) fn properties(&self, device: c_int) -> Result<PropertiesV12> {
        let members = self.members_of(device)?;
        let all = || members.iter().map(|&member| &self.physical[member]);
        let speed_of = |(offer, hardware): &(Offer, Hardware)| {
            hardware.megabits.unwrap_or((offer.cost.bytes_per_ns * 8000.0) as c_int).max(1)
        };
        let (first, hardware) = &self.physical[members[0]];
        let takes_gpu_memory = members.iter().all(|&member| self.takes_gpu_memory[member]);
        let gpu = NCCL_PTR_CUDA | NCCL_PTR_DMABUF;
        let mut guid = DefaultHasher::new();
        (hardware.node_guid.as_ref().unwrap_or(&first.device.name), hardware.port).hash(&mut guid);
        let pci_path = hardware.pci_path.as_ref().map(|path| intern(path.as_os_str().as_bytes()));
        let devs = std::array::from_fn(|index| members.get(index).map_or(0, |&it| it as c_int));
        Ok(PropertiesV12 {
            name: intern(self.name_of(members).as_bytes()).as_ptr(),
            pciPath: pci_path.map_or(std::ptr::null(), CStr::as_ptr),
            guid: guid.finish(),
            ptrSupport: if takes_gpu_memory { NCCL_PTR_HOST | gpu } else { NCCL_PTR_HOST },
            // That would promise that registering part of a registered range costs nothing.
            regIsGlobal: 0,
            forceFlush: 0,
            speed: all().map(speed_of).fold(0, c_int::saturating_add),
            port: hardware.port,
            latency: all().map(|(it, _)| it.cost.fixed_ns as f32 / 1000.0).fold(0.0, f32::max),
            maxComms: MAX_COMMS,
            maxRecvs: MAX_GROUP as c_int,
            netDeviceType: NCCL_NET_DEVICE_HOST,
            netDeviceVersion: NCCL_NET_DEVICE_INVALID_VERSION,
            vProps: MembersV12 { ndevs: members.len() as c_int, devs },
            // `test` gives sizes as `int`.
            maxP2pBytes: MAX_NET_SIZE,
            maxCollBytes: MAX_NET_SIZE,
            maxMultiRequestSize: 1,
            railId: NCCL_NET_ID_UNDEF,
            planeId: NCCL_NET_ID_UNDEF,
        })
    }
}

/// NCCL keeps these pointers for as long as it likes.
fn intern(text: &[u8]) -> &'static CStr {
    static TEXTS: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text).unwrap_or_default();
    let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = texts.get(text.as_c_str()).copied();
    let kept = kept.unwrap_or_else(|| Box::leak(text.into_boxed_c_str()));
    texts.insert(kept);
    kept
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn sysfs_gives_the_pci_function_the_speed_and_the_port() {
        let folder = tempfile::tempdir().unwrap();
        let sysfs = folder.path().canonicalize().unwrap();
        let place = |path: &str| {
            std::fs::create_dir_all(sysfs.join(path).parent().unwrap()).unwrap();
            sysfs.join(path)
        };
        for (path, text) in [
            ("class/infiniband/mlx5_0/ports/1/rate", "2.5 Gb/sec (1X SDR)\n"),
            ("class/infiniband/mlx5_0/ports/2/rate", "400 Gb/sec (4X NDR)\n"),
            ("class/infiniband/mlx5_0/node_guid", "0c42:a103\n"),
            ("class/infiniband/efa_0/node_guid", "0000:0000\n"),
            ("class/net/eth0/speed", "-1\n"),
            ("class/net/veth0/speed", "10000\n"),
        ] {
            std::fs::write(place(path), text).unwrap();
        }
        for (path, target) in [
            ("devices/0000:3b:00.0/subsystem", "bus/pci"),
            ("devices/0000:3b:00.0/virtio0/subsystem", "bus/virtio"),
            ("class/infiniband/mlx5_0/device", "devices/0000:3b:00.0"),
            ("class/infiniband/efa_0/device", "devices/0000:3b:00.0"),
            ("class/net/eth0/device", "devices/0000:3b:00.0/virtio0"),
        ] {
            symlink(sysfs.join(target), place(path)).unwrap();
        }
        for (device, is_pci, megabits, has_guid, port) in [
            ("mlx5_0:1", true, Some(2500), true, 1),
            ("mlx5_0:2", true, Some(400_000), true, 2),
            ("efa_0-rdm", true, None, false, 1),
            ("eth0", true, None, false, 1),
            ("veth0", false, Some(10_000), false, 1),
            ("memfd", false, None, false, 1),
        ] {
            let pci_path = is_pci.then(|| sysfs.join("devices/0000:3b:00.0"));
            let node_guid = has_guid.then(|| "0c42:a103\n".to_owned());
            let expected = Hardware { pci_path, megabits, node_guid, port };
            assert_eq!(Hardware::read(&sysfs, device), expected, "{device}");
        }
    }
}
