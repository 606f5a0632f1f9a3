//! Whether this host has a use for libfabric, judged without loading it.

use std::path::Path;

/// The drivers of AWS's EFA and of Omni-Path, which ordinary verbs serve badly or not at all.
const DRIVERS: [&str; 2] = ["efa", "hfi1"];

pub(crate) fn has_fabric_that_needs_libfabric() -> bool {
    has_such_fabric_in(Path::new("/sys/class"))
}

fn has_such_fabric_in(classes: &Path) -> bool {
    let devices = |class| classes.join(class).read_dir().into_iter().flatten().flatten();
    devices("cxi").next().is_some()
        || devices("infiniband")
            .filter_map(|device| device.path().join("device/driver").read_link().ok())
            .any(|driver| DRIVERS.iter().any(|name| driver.ends_with(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fabrics_without_another_backend_count() {
        for (device, driver, expected) in [
            ("net/eth0", "ena", false),
            ("infiniband/mlx5_0", "mlx5_core", false),
            ("infiniband/rdmap0s6", "efa", true),
            ("infiniband/hfi1_0", "hfi1", true),
            ("cxi/cxi0", "cxi_ss1", true),
        ] {
            let classes = tempfile::tempdir().unwrap();
            let folder = classes.path().join(device).join("device");
            std::fs::create_dir_all(&folder).unwrap();
            let target = format!("../../bus/pci/drivers/{driver}");
            std::os::unix::fs::symlink(target, folder.join("driver")).unwrap();
            assert_eq!(has_such_fabric_in(classes.path()), expected, "{device}");
        }
    }
}
