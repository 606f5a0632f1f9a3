//! Builds the stand-ins for the CUDA and ROCm runtimes, for the tests of any crate.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Each source, and its library.
pub(crate) const LIBRARIES: [(&str, &str); 2] =
    [("cuda.c", "libcuda.so.1"), ("rocm.c", "libhsa-runtime64.so.1")];

/// The folder that holds both. They are compiled once for each state of their sources.
pub(crate) fn folder() -> PathBuf {
    let roots = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let sources = roots.map(|root| root.join("tests/stand-ins/gpu")).find(|path| path.is_dir());
    let (sources, mut state) = (sources.unwrap(), DefaultHasher::new());
    for name in ["device.h", "cuda.c", "rocm.c"] {
        std::fs::read(sources.join(name)).unwrap().hash(&mut state);
    }
    let built = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(format!("gpu-stand-ins/{:016x}", state.finish()));
    std::fs::create_dir_all(&built).unwrap();
    let lock = File::create(built.join("lock")).unwrap();
    lock.lock().unwrap();
    for (source, library) in LIBRARIES.into_iter().filter(|(_, name)| !built.join(name).exists()) {
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-pthread", &format!("-Wl,-soname,{library}")]);
        let status =
            compiler.arg(sources.join(source)).arg("-o").arg(built.join("unfinished")).status();
        assert!(status.expect("this test needs a C compiler").success(), "{compiler:?} failed");
        std::fs::rename(built.join("unfinished"), built.join(library)).unwrap();
    }
    built
}
