//! Gives the library the name that it is installed under.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libweftlink.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
