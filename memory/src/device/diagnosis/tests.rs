use std::fs;
use std::os::unix::fs::symlink;

use super::*;

const GPU: &str = "pci0000:3a/0000:3a:00.0/0000:3b:00.0/0000:3c:08.0/0000:3d:00.0";
const NEAR_NIC: &str = "pci0000:3a/0000:3a:00.0/0000:3b:00.0/0000:3c:10.0/0000:3e:00.0";
const FAR_NIC: &str = "pci0000:d7/0000:d7:00.0/0000:d8:00.0";
const BOTH: NicAbilities = NicAbilities { dma_buf: true, peer_memory: true };

struct Host(tempfile::TempDir);

impl Host {
    /// A GPU with a large BAR, `mlx5_0` beside it, and `mlx5_1` on the other socket.
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        host.add_device(GPU, ("0x10de", "0x030200"), 64 << 30);
        for (nic, name) in [(NEAR_NIC, "mlx5_0"), (FAR_NIC, "mlx5_1")] {
            host.add_device(nic, ("0x15b3", "0x020700"), 32 << 20);
            host.link(&format!("class/infiniband/{name}/device"), &format!("devices/{nic}"));
        }
        host
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.place(path), format!("{text}\n")).unwrap();
    }

    fn link(&self, path: &str, target: &str) {
        let _ = fs::remove_file(self.place(path));
        symlink(self.0.path().join(target), self.place(path)).unwrap();
    }

    fn add_device(&self, path: &str, (vendor, class): (&str, &str), bar: u64) {
        let line = |first: u64, len: u64| {
            format!("{first:#018x} {:#018x} 0x000000000014220c", (first + len).max(1) - 1)
        };
        let unused = line(0, 0);
        // The last is a window for virtual functions, which is no BAR.
        let bars = [line(0xb800_0000, 16 << 20), line(1 << 45, bar)];
        let rest = [&*unused; 5].join("\n") + "\n" + &line(1 << 46, 1 << 40);
        self.write(&format!("devices/{path}/resource"), &(bars.join("\n") + "\n" + &rest));
        self.write(&format!("devices/{path}/vendor"), vendor);
        self.write(&format!("devices/{path}/class"), class);
        let name = name_of(Path::new(path));
        self.link(&format!("bus/pci/devices/{name}"), &format!("devices/{path}"));
    }

    fn set_iommu(&self, device: &str, kind: &str) {
        let group = format!("kernel/iommu_groups/{}", device.len());
        self.write(&format!("{group}/type"), kind);
        self.link(&format!("devices/{device}/iommu_group"), &group);
    }

    fn sysfs(&self) -> Sysfs {
        Sysfs::at(self.0.path())
    }

    fn diagnose(&self, gpu: &GpuInfo, nic: &str, abilities: NicAbilities) -> (Way, Vec<Obstacle>) {
        let Diagnosis { way, obstacles } = self.sysfs().diagnose(gpu, (nic, abilities), false);
        (way, obstacles)
    }
}

fn gpu(vendor: Vendor, has_dma_buf: bool) -> GpuInfo {
    GpuInfo { vendor, ordinal: 0, pci_address: "0000:3d:00.0".to_owned(), has_dma_buf }
}

#[test]
fn a_dma_buf_needs_both_drivers_and_otherwise_the_vendors_own_module_serves() {
    let old_nic = NicAbilities { dma_buf: false, ..BOTH };
    for (vendor, module, other) in [
        (Vendor::Cuda, "module/nvidia_peermem", Vendor::Rocm),
        (Vendor::Cuda, "kernel/mm/memory_peers/nv_mem", Vendor::Rocm),
        (Vendor::Rocm, "kernel/mm/memory_peers/amdkfd", Vendor::Cuda),
    ] {
        let host = Host::new();
        assert_eq!(host.diagnose(&gpu(vendor, true), "mlx5_0:1", BOTH), (Way::DmaBuf, vec![]));
        assert_eq!(
            host.diagnose(&gpu(vendor, false), "mlx5_0:1", BOTH),
            (Way::Staged, vec![Obstacle::GpuLacksDmaBuf(vendor), Obstacle::NoModule(vendor)])
        );
        host.write(&format!("{module}/version"), "1.0");
        assert_eq!(
            host.diagnose(&gpu(vendor, true), "mlx5_0:1", old_nic),
            (Way::PeerMemory, vec![Obstacle::NicLacksDmaBuf])
        );
        assert_eq!(host.diagnose(&gpu(other, true), "mlx5_0:1", old_nic).0, Way::Staged);
    }
}

#[test]
fn a_backend_without_device_memory_is_the_only_obstacle_worth_naming() {
    let neither = NicAbilities { dma_buf: false, peer_memory: false };
    let found = Host::new().diagnose(&gpu(Vendor::Cuda, false), "mlx5_1", neither);
    assert_eq!(found, (Way::Staged, vec![Obstacle::Backend]));
}

#[test]
fn only_an_iommu_that_translates_is_an_obstacle() {
    let (host, gpu) = (Host::new(), gpu(Vendor::Cuda, true));
    host.set_iommu(NEAR_NIC, "identity");
    assert_eq!(host.diagnose(&gpu, "mlx5_0", BOTH), (Way::DmaBuf, vec![]));
    for kind in ["DMA", "DMA-FQ"] {
        host.set_iommu(NEAR_NIC, kind);
        let iommu = Obstacle::Iommu("0000:3e:00.0".to_owned());
        assert_eq!(host.diagnose(&gpu, "mlx5_0", BOTH), (Way::Staged, vec![iommu]));
    }
}

#[test]
fn a_small_bar_and_another_root_complex_are_named_unless_the_layout_is_trusted() {
    let (host, gpu) = (Host::new(), gpu(Vendor::Cuda, true));
    host.add_device(GPU, ("0x10de", "0x030200"), 256 << 20);
    let (way, obstacles) = host.diagnose(&gpu, "mlx5_1:1", BOTH);
    let distance = Obstacle::Distance("pci0000:3a".to_owned(), "pci0000:d7".to_owned());
    assert_eq!(
        (way, &obstacles[..]),
        (Way::Staged, &[Obstacle::SmallBar(256 << 20), distance][..])
    );
    assert!(obstacles[0].to_string().contains("only 256 MiB"));
    assert_eq!(host.sysfs().diagnose(&gpu, ("mlx5_1:1", BOTH), true).way, Way::DmaBuf);
}

#[test]
fn a_subfunction_lies_where_its_parent_does() {
    let host = Host::new();
    host.write(&format!("devices/{FAR_NIC}/mlx5_core.sf.2/sfnum"), "2");
    host.link("class/infiniband/mlx5_2/device", &format!("devices/{FAR_NIC}/mlx5_core.sf.2"));
    let (_, obstacles) = host.diagnose(&gpu(Vendor::Cuda, true), "mlx5_2", BOTH);
    assert!(matches!(obstacles[..], [Obstacle::Distance(..)]));
}

#[test]
fn what_is_missing_or_garbled_is_no_obstacle() {
    let (host, gpu) = (Host::new(), gpu(Vendor::Cuda, true));
    host.write(&format!("devices/{GPU}/resource"), "0x10 zz\n\n0xffffffffffffffff 0x0");
    assert_eq!(host.diagnose(&gpu, "rxe0:1", BOTH), (Way::DmaBuf, vec![]));
    assert_eq!(Sysfs::at(host.place("absent")).layout_obstacles(&gpu, "mlx5_1"), []);
}

#[test]
fn only_gpus_count_as_their_vendors() {
    let host = Host::new();
    host.add_device("pci0000:00/0000:00:01.1", ("0x1002", "0x040300"), 16 << 10);
    assert_eq!(host.sysfs().vendors(), [Vendor::Cuda]);
    host.add_device("pci0000:00/0000:00:02.0", ("0x1002", "0x120000"), 256 << 30);
    assert_eq!(host.sysfs().vendors(), Vendor::ALL);
}
