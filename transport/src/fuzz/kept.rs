//! Kept samples of wire formats. A crate has its own in `src/formats.txt`, one on each line.
//!
//! `make snapshots` adds those of a new format or version, and never changes one.

use std::fmt::Debug;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::Decoder;

/// A crate's samples of one version.
pub struct Kept {
    file: PathBuf,
    version: String,
}

impl Kept {
    /// Those of the crate in this folder.
    pub fn new(folder: &str, version: impl ToString) -> Self {
        Self { file: Path::new(folder).join("src/formats.txt"), version: version.to_string() }
    }

    /// Panics unless these are the kept bytes. They are given back, to be read.
    #[track_caller]
    pub fn bytes<T: AsRef<[u8]>>(&self, name: &str, bytes: T) -> T {
        self.check(name, &[hex(bytes.as_ref())]);
        bytes
    }

    /// Panics unless this is the kept value, such as a list of codes or of offsets.
    #[track_caller]
    pub fn value(&self, name: &str, value: impl Debug) {
        self.check(name, &[format!("{value:?}")]);
    }

    /// Panics unless each of the named decoders still has its kept seeds, and accepts them.
    #[track_caller]
    pub fn seeds(&self, decoders: &[Decoder], names: &[&str]) {
        for name in names {
            let decoder = decoders.iter().find(|it| it.name == *name).expect("a decoder's name");
            let seeds = (decoder.seeds)();
            self.check(name, &Vec::from_iter(seeds.iter().map(|seed| hex(seed))));
            assert!(seeds.iter().all(|seed| (decoder.decode)(seed)), "{name} is refused");
        }
    }

    #[track_caller]
    fn check(&self, name: &str, written: &[String]) {
        let start = format!("{name}, version {}: ", self.version);
        let text = std::fs::read_to_string(&self.file).unwrap_or_default();
        let kept = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix(&start)));
        for sample in &kept {
            assert!(
                written.iter().any(|it| it == sample),
                "{start}it was {sample}, and is now {written:#?}; a change takes a new version"
            );
        }
        if kept.is_empty() {
            let may_add = std::env::var_os("UPDATE_SNAPSHOTS").is_some();
            assert!(may_add, "{start}no sample is kept; run `make snapshots`");
            let lines = String::from_iter(written.iter().map(|it| format!("{start}{it}\n")));
            let file = std::fs::File::options().create(true).append(true).open(&self.file);
            file.and_then(|mut file| file.write_all(lines.as_bytes())).expect("a writable file");
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The offsets of these fields of a type that is sent as it lies in memory, and then its size.
#[doc(hidden)]
#[macro_export]
macro_rules! layout {
    ($type:ty: $($field:ident),*) => {
        [$(::std::mem::offset_of!($type, $field),)* size_of::<$type>()]
    };
}
