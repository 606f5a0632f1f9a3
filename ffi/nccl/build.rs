//! Gives the library the name that it is installed under, and keeps it loaded.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl-net-weftlink.so");
    // NCCL may close it while its threads run, and open it again.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
