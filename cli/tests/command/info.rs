//! `weftlink info`.

#[path = "../../../tests/common/gpu_stand_ins.rs"]
mod gpu_stand_ins;

use crate::job::unreadable_host_id;
use crate::launcher::weftlink;
use crate::printed::succeeds;

#[test]
fn the_version_backends_and_devices_are_listed() {
    let stdout = succeeds(&mut weftlink("info"));
    assert!(stdout.starts_with(concat!("weftlink ", env!("CARGO_PKG_VERSION"), "\n")), "{stdout}");
    for words in ["\nshm: available\n  memfd: ", "\ntcp: available\n  ", "127.0.0.1"] {
        assert!(stdout.contains(words), "{stdout}");
    }
}

#[test]
fn an_unavailable_backend_is_explained_and_is_no_failure() {
    let stdout = succeeds(weftlink("info").env("WEFTLINK_HOST_ID", unreadable_host_id()));
    for words in ["\nshm: unavailable: WEFTLINK_HOST_ID is", "\ntcp: available\n"] {
        assert!(stdout.contains(words), "{stdout}");
    }
}

#[test]
fn each_gpu_is_listed_with_its_path_to_each_device() {
    let with_gpus = |setting| {
        let mut command = weftlink("info");
        command.env("LD_LIBRARY_PATH", gpu_stand_ins::folder());
        succeeds(command.env("WEFTLINK_GPU_DIRECT", setting))
    };
    let stdout = with_gpus(" Auto ");
    let staged = "  shm memfd: staged through the host\n    this backend takes no device memory\n";
    for gpu in ["CUDA device 2: at fffe:c2:00.0", "ROCm device 1: at fffe:a3:00.1"] {
        assert!(stdout.contains(&format!("\n{gpu}\n{staged}")), "{stdout}");
    }
    assert!(with_gpus("off").contains("\n    WEFTLINK_GPU_DIRECT is off\n"));
    assert!(with_gpus("maybe").contains("\nGPUs: unavailable: WEFTLINK_GPU_DIRECT is"));
}
