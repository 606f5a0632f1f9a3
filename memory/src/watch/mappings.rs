//! What kind of memory lies at an address.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::{procmap_query, procmap_query_flags};

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<procmap_query>(b'f' as u32, 17);

struct Mapping {
    range: Range<usize>,
    /// Whether it is writable, private and not a file's. A file loses pages with no event, and a
    /// region that was registered while read-only would stay so.
    is_private: bool,
}

/// The mappings that hold these pages, if all are private. They are watched whole, since watching
/// a part would split one, and `mremap` refuses a range that has been split.
pub(super) fn private_span(pages: &Range<usize>) -> Option<Range<usize>> {
    let maps = File::open("/proc/self/maps").ok()?;
    match query(&maps, pages.start) {
        // Before Linux 6.11 there is only the text, which takes long in a large program.
        Err(cause) if cause.raw_os_error() == Some(libc::ENOTTY) => span(pages, listed(maps)),
        first => span(pages, queried(&maps, first.ok()?)),
    }
}

fn span(pages: &Range<usize>, mappings: impl Iterator<Item = Mapping>) -> Option<Range<usize>> {
    let mut span = pages.start..pages.start;
    for Mapping { range, is_private } in mappings {
        if range.end <= span.end {
            continue;
        }
        if range.start > span.end || !is_private {
            break;
        }
        span = span.start.min(range.start)..range.end;
        if span.end >= pages.end {
            return Some(span);
        }
    }
    None
}

fn queried(maps: &File, first: Mapping) -> impl Iterator<Item = Mapping> {
    std::iter::successors(Some(first), |last| query(maps, last.range.end).ok())
}

fn query(maps: &File, address: usize) -> io::Result<Mapping> {
    // SAFETY: it is plain numbers.
    let mut query: procmap_query = unsafe { std::mem::zeroed() };
    (query.size, query.query_addr) = (size_of_val(&query) as u64, address as u64);
    // SAFETY: that is the request's argument, and it asks for no names.
    if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let has = |flag| query.vma_flags & flag as u64 != 0;
    let is_private = has(procmap_query_flags::PROCMAP_QUERY_VMA_WRITABLE)
        && !has(procmap_query_flags::PROCMAP_QUERY_VMA_SHARED)
        && (query.dev_major, query.dev_minor, query.inode) == (0, 0, 0);
    Ok(Mapping { range: query.vma_start as usize..query.vma_end as usize, is_private })
}

fn listed(maps: File) -> impl Iterator<Item = Mapping> {
    BufReader::new(maps).split(b'\n').map_while(|line| {
        let line = line.ok()?;
        let mut fields = line.utf8_chunks().next()?.valid().split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let (rights, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
        let address = |text| usize::from_str_radix(text, 16).ok();
        let is_private = matches!((rights, device, inode), ("rw-p" | "rwxp", "00:00", "0"));
        Some(Mapping { range: address(start)?..address(end)?, is_private })
    })
}

#[cfg(test)]
mod tests {
    use rustix::mm::MprotectFlags;

    use super::*;
    use crate::Allocation;
    use crate::cache::tests::{PAGE, Pages, alone};

    #[test]
    fn the_text_and_the_query_find_the_same_spans() {
        let _alone = alone();
        let (pages, shared) = (Pages::new(6), Allocation::new(PAGE).unwrap());
        for index in [0, 5] {
            pages.protect(index, MprotectFlags::READ);
        }
        pages.protect(2, MprotectFlags::READ | MprotectFlags::WRITE | MprotectFlags::EXEC);
        let at = |range: Range<usize>| pages.at(range.start).addr()..pages.at(range.end).addr();
        for (asked, expected) in [
            (at(3..4), Some(at(3..5))),
            (at(1..4), Some(at(1..5))),
            (at(0..2), None),
            (at(4..6), None),
            (shared.as_ptr().addr()..shared.as_ptr().addr() + 1, None),
            (PAGE..2 * PAGE, None),
        ] {
            assert_eq!(private_span(&asked), expected);
            assert_eq!(span(&asked, listed(File::open("/proc/self/maps").unwrap())), expected);
        }
    }
}
