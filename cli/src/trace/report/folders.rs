//! Finds the traces in the user's folders, and makes the damaged ones readable.
//!
//! Babeltrace refuses a whole trace if one of its files is cut short. So each such stream is mended
//! in a copy, which is read by itself up to the event that was cut.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use weftlink_tracing::{FORMAT_PREFIX, FORMAT_VERSION};

/// The layout of the packets that LTTng writes on a little-endian host. Sizes in them are in bits.
mod layout {
    pub(super) const METADATA_MAGIC: [u8; 4] = 0x75d1_1d57_u32.to_le_bytes();
    pub(super) const METADATA_SIZES: usize = 24;
    pub(super) const METADATA_HEADER: usize = 37;
    pub(super) const STREAM_MAGIC: [u8; 4] = 0xc1fc_1fc1_u32.to_le_bytes();
    pub(super) const STREAM_SIZES: usize = 48;
    pub(super) const STREAM_HEADER: usize = 84;
    pub(super) const INDEX_HEADER: u64 = 16;
}

const MAX_METADATA_BYTES: u64 = 64 << 20;

/// What one session recorded on one host. It has one clock.
pub(super) struct Trace {
    pub(super) path: PathBuf,
    pub(super) host: String,
    pub(super) parts: Vec<Part>,
    /// Whether any packet has more than its header.
    pub(super) has_events: bool,
    _mended: Option<TempDir>,
}

/// A folder that Babeltrace can read.
pub(super) struct Part {
    pub(super) folder: PathBuf,
    /// It is known to break off, and the user has been told.
    pub(super) is_cut: bool,
}

/// The traces that have Weftlink's events. Whatever is wrong is added to `problems`.
pub(super) fn find_traces(roots: &[PathBuf], problems: &mut Vec<String>) -> Vec<Trace> {
    let (mut traces, mut visited) = (Vec::new(), HashSet::new());
    for root in roots {
        if root.canonicalize().is_ok_and(|root| visited.contains(&root)) {
            continue;
        }
        let (found_before, problems_before) = (traces.len(), problems.len());
        let folders = folders_with_metadata(root, &mut visited, problems);
        for folder in &folders {
            match open(folder, problems) {
                Ok(trace) => traces.extend(trace),
                Err(cause) => problems.push(format!("cannot read the trace {folder:?}: {cause}")),
            }
        }
        if traces.len() > found_before || problems.len() > problems_before {
            continue;
        }
        problems.push(if !folders.is_empty() {
            format!("{root:?} is a trace, but holds none of Weftlink's events")
        } else if fs::read_dir(root).is_ok_and(|mut entries| entries.next().is_none()) {
            format!("{root:?} is empty; name the folder that `weftlink trace -o` wrote")
        } else {
            format!(
                "{root:?} is not a trace, or is one that recorded nothing: it has no file named \
                 metadata; name the folder that `weftlink trace -o` wrote"
            )
        });
    }
    traces
}

fn folders_with_metadata(
    root: &Path,
    visited: &mut HashSet<PathBuf>,
    problems: &mut Vec<String>,
) -> Vec<PathBuf> {
    let (mut found, mut left) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = left.pop() {
        match folder.canonicalize().and_then(|real| Ok((fs::read_dir(&real)?, real))) {
            Ok((entries, real)) => {
                if !visited.insert(real) {
                    continue;
                }
                if folder.join("metadata").is_file() {
                    found.push(folder);
                } else {
                    left.extend(entries.flatten().map(|entry| entry.path()).filter(|p| p.is_dir()));
                }
            }
            Err(cause) => problems.push(format!("cannot read the folder {folder:?}: {cause}")),
        }
    }
    found.sort();
    found
}

fn open(folder: &Path, problems: &mut Vec<String>) -> io::Result<Option<Trace>> {
    let (metadata, is_whole) = read_metadata(&folder.join("metadata"))?;
    let after = |prefix: &str| metadata.split_once(prefix)?.1.split('"').next();
    match after(FORMAT_PREFIX) {
        Some(version) if version.parse() == Ok(FORMAT_VERSION) => {}
        Some(version) => {
            return Err(io::Error::other(format!(
                "it has version {version} of the format, and this command reads version \
                 {FORMAT_VERSION}; use the weftlink that recorded it"
            )));
        }
        None if is_whole => return Ok(None),
        None => return Err(io::Error::other("its metadata is cut short, or is not LTTng's")),
    }
    let (path, host) = (folder.to_owned(), after("hostname = \"").unwrap_or_default().to_owned());
    let mut cut_short = |file: &Path| {
        problems.push(format!("{file:?} is cut short or damaged, so events are missing"));
    };
    if !is_whole {
        cut_short(&folder.join("metadata"));
    }

    let (mut whole, mut broken, mut is_intact) = (Vec::new(), Vec::new(), is_whole);
    let mut has_events = false;
    for stream in streams(folder)? {
        let (extent, indexed) = (measure(&stream)?, packets_in_index(&stream));
        has_events |= extent.has_events;
        if extent.whole < extent.len || extent.packets < indexed {
            cut_short(&stream);
            is_intact = false;
        }
        match extent.whole == extent.len {
            true if extent.len == 0 => {}
            true => whole.push(stream),
            false => broken.push((stream, extent)),
        }
    }
    if is_intact {
        let parts = vec![Part { folder: path.clone(), is_cut: false }];
        return Ok(Some(Trace { path, host, parts, has_events, _mended: None }));
    }

    let (mended, mut parts) = (TempDir::new()?, Vec::new());
    let mut add_part = |is_cut| {
        let folder = mended.path().join(parts.len().to_string());
        fs::create_dir(&folder).and_then(|()| fs::write(folder.join("metadata"), &metadata))?;
        parts.push(Part { folder: folder.clone(), is_cut });
        io::Result::Ok(folder)
    };
    if !whole.is_empty() {
        let folder = add_part(!is_whole)?;
        for (number, stream) in whole.iter().enumerate() {
            symlink(stream.canonicalize()?, folder.join(format!("stream{number}")))?;
        }
    }
    for (stream, extent) in broken.iter().filter(|(_, extent)| extent.usable > 0) {
        mend(stream, extent, &add_part(true)?.join("stream"))?;
    }
    Ok(Some(Trace { path, host, parts, has_events, _mended: Some(mended) }))
}

/// The text up to its last whole declaration, and whether that is all of it.
fn read_metadata(path: &Path) -> io::Result<(String, bool)> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_METADATA_BYTES).read_to_end(&mut bytes)?;
    let (mut text, mut rest, mut is_whole) = (Vec::new(), &bytes[..], true);
    while rest.starts_with(&layout::METADATA_MAGIC) && rest.len() >= layout::METADATA_HEADER {
        let size = |at: usize| u32::from_le_bytes(rest[at..at + 4].try_into().expect("4")) / 8;
        let [content, packet] = [0, 4].map(|at| size(layout::METADATA_SIZES + at) as usize);
        let Some(inside) = rest.get(layout::METADATA_HEADER..content.min(rest.len())) else {
            break;
        };
        text.extend_from_slice(inside);
        is_whole &= packet <= rest.len();
        rest = &rest[packet.max(content).min(rest.len())..];
    }
    let text = if text.is_empty() { &bytes } else { &text };
    is_whole &= rest.is_empty() || rest.len() == bytes.len();
    let text = String::from_utf8_lossy(text);
    let end = text.rfind("\n};").map_or(0, |at| at + 3);
    Ok((format!("{}\n", &text[..end]), is_whole && end > 0 && text[end..].trim().is_empty()))
}

/// The stream files that there are, and those that the index says there were.
fn streams(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if entry.path().is_file() && name != "metadata" && name.as_encoded_bytes()[0] != b'.' {
            names.push(name);
        }
    }
    let indexes = fs::read_dir(folder.join("index")).into_iter().flatten().flatten();
    names.extend(indexes.filter_map(|entry| Some(entry.path().file_stem()?.to_owned())));
    names.sort();
    names.dedup();
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

/// It is the only sign of a stream that was cut between two packets.
fn packets_in_index(stream: &Path) -> u64 {
    let count = || {
        let mut name = stream.file_name()?.to_owned();
        name.push(".idx");
        let (index, mut entry) =
            (File::open(stream.with_file_name("index").join(name)).ok()?, [0; 4]);
        index.read_exact_at(&mut entry, layout::INDEX_HEADER - 4).ok()?;
        let entries = index.metadata().ok()?.len() - layout::INDEX_HEADER;
        entries.checked_div(u32::from_be_bytes(entry).into())
    };
    count().unwrap_or(0)
}

/// How much of a stream is there.
#[derive(Default)]
struct Extent {
    len: u64,
    /// The whole packets at its start, and their bytes.
    packets: u64,
    whole: u64,
    /// Those bytes, and the events of a packet that breaks off after them.
    usable: u64,
    has_events: bool,
}

fn measure(stream: &Path) -> io::Result<Extent> {
    let file = match File::open(stream) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Extent::default()),
        opened => opened?,
    };
    let mut extent = Extent { len: file.metadata()?.len(), ..Extent::default() };
    let mut header = [0; layout::STREAM_HEADER];
    while file.read_exact_at(&mut header, extent.whole).is_ok() {
        let size = |at: usize| u64::from_le_bytes(header[at..at + 8].try_into().expect("8")) / 8;
        let [content, packet] = [0, 8].map(|at| size(layout::STREAM_SIZES + at));
        if !header.starts_with(&layout::STREAM_MAGIC)
            || !(layout::STREAM_HEADER as u64..=packet).contains(&content)
        {
            break;
        }
        extent.has_events |= content > layout::STREAM_HEADER as u64;
        if packet > extent.len - extent.whole {
            extent.usable = extent.len.min(extent.whole + content);
            break;
        }
        (extent.packets, extent.whole) = (extent.packets + 1, extent.whole + packet);
        extent.usable = extent.whole;
    }
    Ok(extent)
}

/// Copies what is usable, and makes the last packet say that it ends there.
fn mend(stream: &Path, extent: &Extent, copy: &Path) -> io::Result<()> {
    let mut copy = File::create(copy)?;
    io::copy(&mut File::open(stream)?.take(extent.usable), &mut copy)?;
    if extent.usable > extent.whole {
        let bits = (8 * (extent.usable - extent.whole)).to_le_bytes();
        copy.write_all_at(&bits.repeat(2), extent.whole + layout::STREAM_SIZES as u64)?;
    }
    Ok(())
}
