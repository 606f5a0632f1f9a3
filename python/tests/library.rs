//! One wheel serves every Python and every PyTorch only if its library is linked to neither.

use std::process::Command;

#[test]
fn the_library_needs_neither_libpython_nor_libtorch() {
    let library = std::env::current_exe().unwrap().with_file_name("libweftlink_python.so");
    let listing = Command::new("readelf").arg("--dynamic").arg(library).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let needed = Vec::from_iter(listing.lines().filter(|line| line.contains("(NEEDED)"))).concat();
    assert!(needed.contains("libc.so"), "{listing}");
    for name in ["libpython", "libtorch", "libc10"] {
        assert!(!needed.contains(name), "{listing}");
    }
}
