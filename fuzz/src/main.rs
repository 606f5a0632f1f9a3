//! libFuzzer, on the target that `FUZZ_TARGET` names. It seeds the folder `FUZZ_CORPUS`, if given.

#![no_main]

use std::sync::LazyLock;

use weftlink_fuzz::Target;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let crates = [
        weftlink_engine::fuzz::DECODERS,
        weftlink_bootstrap::fuzz::DECODERS,
        weftlink_collectives::fuzz::DECODERS,
        weftlink_nccl::fuzz::DECODERS,
        weftlink_offload::fuzz::DECODERS,
        weftlink_services::fuzz::DECODERS,
        weftlink_transport_ofi::fuzz::DECODERS,
        weftlink_transport_shm::fuzz::DECODERS,
        weftlink_transport_tcp::fuzz::DECODERS,
        weftlink_transport_urma::fuzz::DECODERS,
        weftlink_transport_verbs::fuzz::DECODERS,
    ];
    Target::new(&std::env::var("FUZZ_TARGET").unwrap_or_default(), &crates)
});

libfuzzer_sys::fuzz_target!(
    init: {
        if let Some(corpus) = std::env::var_os("FUZZ_CORPUS") {
            TARGET.write_seeds(corpus.as_ref()).expect("the corpus is a folder");
        }
    },
    |input: &[u8]| TARGET.run(input)
);
