//! What `/proc` tells of a process, which is named by its id or as `self`.

use std::path::{Path, PathBuf};

/// More than any chain of wrappers between a launcher and its rank.
const MAX_ANCESTORS: usize = 16;

/// The ids of its parent, of that one's parent, and so on.
pub(super) fn ancestors(process: &str) -> impl Iterator<Item = String> + use<> {
    let parent_of = |process: &String| {
        let status = read(process, "status")?;
        status.lines().find_map(|line| Some(line.strip_prefix("PPid:")?.trim().to_owned()))
    };
    std::iter::successors(Some(process.to_owned()), parent_of).skip(1).take(MAX_ANCESTORS)
}

pub(super) fn command_line(process: &str) -> Option<String> {
    read(process, "cmdline")
}

/// A file that it has mapped, whose name starts with one of `prefixes`.
pub(super) fn mapped_file(process: &str, prefixes: &[&str]) -> Option<PathBuf> {
    read(process, "maps")?.lines().find_map(|line| {
        let path = Path::new(&line[line.find('/')?..]);
        let name = path.file_name()?.to_str()?;
        prefixes.iter().any(|prefix| name.starts_with(prefix)).then(|| path.to_owned())
    })
}

fn read(process: &str, file: &str) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/{process}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
