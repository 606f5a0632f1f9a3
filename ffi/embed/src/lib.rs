//! Embeds the shared library of a dependency in a program.
//!
//! Cargo builds a dependency's `cdylib` beside its `rlib`, but stable Cargo tells only the compiler
//! where. A macro runs inside the compiler, and so can read that from its arguments.

use std::path::PathBuf;

use proc_macro::{Literal, TokenStream};

/// The bytes of the shared library of the crate with this name, as a `&[u8]`. They are empty under
/// `cargo check` and in editors, which build no libraries.
#[proc_macro]
pub fn shared_library(name: TokenStream) -> TokenStream {
    let prefix = format!("{name}=");
    let archive = compiler_arguments()
        .filter_map(|argument| argument.strip_prefix(&prefix).map(PathBuf::from))
        .find(|path| path.extension().is_some_and(|extension| extension == "rlib"));
    let library = archive.and_then(|path| std::path::absolute(path.with_extension("so")).ok());
    let code = match library.filter(|path| path.exists()) {
        Some(path) => format!("include_bytes!({})", Literal::string(&path.to_string_lossy())),
        None => "&[]".to_owned(),
    };
    code.parse().expect("it is Rust")
}

/// Cargo moves them to a file if they are too long.
fn compiler_arguments() -> impl Iterator<Item = String> {
    std::env::args_os().filter_map(|argument| argument.into_string().ok()).flat_map(|argument| {
        match argument.strip_prefix('@').and_then(|file| std::fs::read_to_string(file).ok()) {
            Some(lines) => lines.lines().map(str::to_owned).collect(),
            None => vec![argument],
        }
    })
}
