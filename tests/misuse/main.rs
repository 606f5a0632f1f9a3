//! Safe Rust cannot touch a buffer that is in flight.
//!
//! Each program in `cases/` must compile as it stands, and must fail with the expected error codes,
//! and no others, once its `#[cfg(misuse)]` lines are added. The compiler's wording plays no part.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The error codes that a case gives, with `""` for an error that has none.
fn errors(case: &str, library: &Path, misuse: bool) -> (Vec<String>, String) {
    let output_folder = tempfile::tempdir().unwrap();
    let beside_cargo = Path::new(env!("CARGO")).with_file_name("rustc");
    let compiler = match std::env::var_os("RUSTC") {
        Some(chosen) => chosen.into(),
        None if beside_cargo.exists() => beside_cargo,
        None => PathBuf::from("rustc"),
    };
    let output = Command::new(compiler)
        .arg(format!("{}/tests/misuse/cases/{case}.rs", env!("CARGO_MANIFEST_DIR")))
        .args(["--edition=2024", "--emit=metadata", "--error-format=short", "--cap-lints=allow"])
        .args(misuse.then_some("--cfg=misuse"))
        .arg(format!("--out-dir={}", output_folder.path().display()))
        .arg(format!("--extern=weftlink={}", library.display()))
        .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stderr).into_owned();
    let after_place = text.lines().filter_map(|line| Some(line.split_once(": error")?.1));
    let code = |rest: &str| rest.split(':').next().unwrap().trim_matches(['[', ']']).to_owned();
    let codes: Vec<_> = after_place.map(code).collect();
    assert_eq!(output.status.success(), codes.is_empty(), "{text}");
    (codes, text)
}

/// Cargo has put the library beside this binary, among builds that are older or were made by other
/// compilers. The newest one that this compiler can use is the current one.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::current_exe().unwrap().with_file_name("");
    let mut builds: Vec<_> = folder.read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    builds.retain(|path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libweftlink-") && name.ends_with(".rlib")
    });
    builds.sort_by_key(|path| path.metadata().unwrap().modified().unwrap());
    let usable =
        builds.into_iter().rfind(|build| errors("library_loads", build, false).0.is_empty());
    usable.unwrap_or_else(|| panic!("{} has no usable build of weftlink", folder.display()))
});

macro_rules! cases {
    ($($case:ident: $codes:expr,)*) => {$(
        #[test]
        fn $case() {
            let (codes, text) = errors(stringify!($case), &LIBRARY, false);
            assert!(codes.is_empty(), "the correct form does not compile:\n{text}");
            let (codes, text) = errors(stringify!($case), &LIBRARY, true);
            assert_eq!(codes, $codes, "{text}");
        }
    )*};
}

cases! {
    owned_send_is_written: ["E0382"],
    owned_receive_is_read: ["E0382"],
    owned_call_is_given_a_borrow: ["E0277"],
    scoped_send_is_written: ["E0502"],
    scoped_receive_is_read: ["E0502"],
    scoped_get_is_read: ["E0502"],
    buffer_dies_before_its_scope: ["E0597"],
    window_dies_before_its_scope: ["E0597"],
    request_escapes_its_scope: ["E0521"],
    window_is_used_as_a_slice: ["E0608", "E0614"],
    scoped_collective_is_read: ["E0502"],
    collective_buffer_dies_before_its_scope: ["E0597"],
    owned_collective_is_given_a_borrow: ["E0277"],
    persistent_input_is_kept_across_a_start: ["E0499"],
    lent_buffer_is_named_by_its_span: ["E0277", "E0277"],
}
