//! Builds the stand-in for liburma, for the tests of every crate that needs it.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The supported releases, as the stand-in names them.
pub(crate) const RELEASES: [&str; 3] = ["v25_12_0", "b081", "00cc16f1"];

/// The path of the stand-in for this release. It is compiled once for each state of its sources.
pub(crate) fn stand_in(release: &str) -> PathBuf {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let folder = folders.map(|root| root.join("tests/stand-ins/urma")).find(|path| path.is_dir());
    let entries = folder.unwrap().read_dir().unwrap();
    let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    files.sort();
    let mut state = DefaultHasher::new();
    files.iter().for_each(|file| std::fs::read(file).unwrap_or_default().hash(&mut state));

    let built = format!("urma-stand-in/{release}-{:016x}", state.finish());
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(built);
    std::fs::create_dir_all(&built).unwrap();
    let lock = File::create(built.join("lock")).unwrap();
    lock.lock().unwrap();
    let (library, unfinished) = (built.join("liburma.so.0"), built.join("unfinished"));
    if !library.exists() {
        files.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-O1", "-pthread"]);
        compiler.arg(format!("-DURMA_RELEASE={release}")).args(files);
        let status = compiler.arg("-o").arg(&unfinished).arg("-ldl").status();
        assert!(status.expect("this test needs a C compiler").success(), "{compiler:?} failed");
        std::fs::rename(unfinished, &library).unwrap();
    }
    library
}
