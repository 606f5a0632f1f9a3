//! Generates bindings that load libibverbs at run time.

use std::path::PathBuf;

/// Each must be in the library for it to load. The newest came with rdma-core 35.
const FUNCTIONS: &str = "_ibv_query_gid_ex|ibv_(\
    (get|free)_device_list|(open|close|query)_device|query_port|(alloc|dealloc)_pd|\
    reg_mr_iova2|reg_dmabuf_mr|dereg_mr|(create|destroy)_(comp_channel|cq|srq|qp|ah)|modify_qp|\
    get_(cq|async)_event|ack_cq_events|ack_async_event|fork_init|is_fork_initialized|\
    (wc_status|event_type|port_state)_str)";

fn main() {
    let bindings = bindgen::builder()
        .header_contents("wrapper.h", "#include <infiniband/verbs.h>")
        .allowlist_function(FUNCTIONS)
        .allowlist_var("IBV_.*")
        .allowlist_type(
            "ibv_(access_flags|send_flags|qp_attr_mask|gid_type|port_attr|device_cap_flags)|\
             ib_uverbs_query_port_flags",
        )
        .dynamic_library_name("Library")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .wrap_unsafe_ops(true)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate()
        .unwrap_or_else(|cause| {
            panic!("{cause}\ninstall libibverbs-dev (Debian) or rdma-core-devel (Red Hat)")
        });
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    bindings.write_to_file(folder.join("verbs.rs")).expect("the build folder is writable");
}
