//! Binds the installed libfabric headers. Nothing is linked: the library is loaded at run time.

use std::error::Error;
use std::path::PathBuf;

use bindgen::callbacks::{IntKind, ParseCallbacks};

const HEADERS: &str = "
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

/* libfabric 2 moved this field into a union, which changes its name in Rust. */
enum { DATA_PROGRESS_OFFSET = offsetof(struct fi_domain_attr, data_progress) };
";

/// Gives every flag the type of the fields that hold it, whatever its value.
#[derive(Debug)]
struct WideFlags;

impl ParseCallbacks for WideFlags {
    fn int_macro(&self, _name: &str, _value: i64) -> Option<IntKind> {
        Some(IntKind::U64)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let found = pkg_config::Config::new().cargo_metadata(false).probe("libfabric");
    let library = found.unwrap_or_else(|cause| {
        panic!("the feature `ofi` needs libfabric's headers (Debian: libfabric-dev): {cause}")
    });
    bindgen::builder()
        .header_contents("libfabric.h", HEADERS)
        .clang_args(library.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_type("fid?_.*")
        .allowlist_var("FI_.*|DATA_PROGRESS_OFFSET")
        .allowlist_function("fi_(getinfo|freeinfo|dupinfo|fabric|version|strerror)")
        .dynamic_library_name("Exports")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .parse_callbacks(Box::new(WideFlags))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate()?
        .write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("libfabric.rs"))?;
    Ok(())
}
