//! The frames that two agents exchange beside the pages.
//!
//! A frame is `KV`, the version, its kind, a transfer's key, and its fields. Numbers have 64 bits,
//! but for pages, which have 32. A text or a list follows its length.

use super::Direction;
use super::layout::{Layout, Order};

const MAGIC: [u8; 2] = *b"KV";
const VERSION: u8 = 1;

/// The engine's tag for frames. A transfer's pages have its key at their sender as theirs.
pub(super) const FRAME_TAG: u64 = 0;
pub(super) const MAX_PAGES: usize = 1 << 20;
pub(super) const MAX_NAME_BYTES: usize = 127;
const MAX_CAUSE_BYTES: usize = 1024;
pub(super) const MAX_FRAME_BYTES: usize = 8 * MAX_PAGES + 1024;

/// Names a transfer at one end: twice its number, and 1 more at the end that started it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub(super) u64);

impl Key {
    /// Numbers count from 1.
    pub(super) fn ours(number: u64) -> Self {
        Self(2 * number + 1)
    }

    pub(super) fn is_ours(self) -> bool {
        self.0 & 1 == 1
    }

    pub(super) fn at_other_end(self) -> Self {
        Self(self.0 ^ 1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Frame {
    /// The first from each end, so that both learn of another version.
    Hello,
    Open(Box<Open>),
    /// The answer to `Open`, with the layout of the pool that it named.
    Accept(Layout),
    /// This many layers of a pull may be sent.
    Release(usize),
    /// The messages of the layers up to this count follow those that were announced before.
    Sending(usize),
    /// The destination has every page.
    Done,
    /// The answer to an `Open` that makes no sense there.
    Refuse(String),
    GiveUp(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Open {
    pub(super) direction: Direction,
    pub(super) tag: Option<u64>,
    /// The pool at the other end.
    pub(super) pool: String,
    /// The first layer there, or `None` if these are to be all that it has.
    pub(super) first_layer: Option<usize>,
    pub(super) layers: usize,
    /// That of the end that opens.
    pub(super) layout: Layout,
    /// At the end that opens, and at the other.
    pub(super) pages: [Vec<u32>; 2],
}

struct Writer(Vec<u8>);

impl Writer {
    fn numbers<const N: usize>(&mut self, numbers: [usize; N]) {
        self.0.extend(numbers.iter().flat_map(|&number| (number as u64).to_le_bytes()));
    }

    fn optional(&mut self, number: Option<usize>) {
        self.numbers([number.is_some().into()]);
        number.into_iter().for_each(|number| self.numbers([number]));
    }

    fn text(&mut self, text: &str) {
        let text = &text[..text.floor_char_boundary(MAX_CAUSE_BYTES)];
        self.numbers([text.len()]);
        self.0.extend(text.as_bytes());
    }

    fn layout(&mut self, it: &Layout) {
        self.numbers([it.layers, it.pages, it.page_bytes, it.planes, it.tokens]);
        self.numbers([it.heads.start, it.heads.end, it.model_heads]);
        self.numbers([it.planes_apart.into(), (it.order == Order::TokensFirst).into()]);
        self.optional(it.page_stride);
    }

    fn open(&mut self, open: &Open) {
        self.numbers([(open.direction == Direction::Pull).into(), open.layers]);
        self.optional(open.tag.map(|tag| tag as usize));
        self.optional(open.first_layer);
        self.text(&open.pool);
        self.layout(&open.layout);
        self.numbers([open.pages[0].len()]);
        self.0.extend(open.pages.iter().flatten().flat_map(|page| page.to_le_bytes()));
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn number(&mut self) -> Option<usize> {
        u64::from_le_bytes(self.bytes(8)?.try_into().ok()?).try_into().ok()
    }

    fn at_most(&mut self, most: usize) -> Option<usize> {
        self.number().filter(|&number| number <= most)
    }

    fn flag(&mut self) -> Option<bool> {
        Some(self.at_most(1)? == 1)
    }

    fn optional(&mut self) -> Option<Option<usize>> {
        if self.flag()? { self.number().map(Some) } else { Some(None) }
    }

    fn text(&mut self, most: usize) -> Option<String> {
        let len = self.at_most(most)?;
        str::from_utf8(self.bytes(len)?).ok().map(str::to_owned)
    }

    fn pages(&mut self, count: usize) -> Option<Vec<u32>> {
        Some(self.bytes(4 * count)?.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    fn layout(&mut self) -> Option<Layout> {
        let layout = Layout {
            layers: self.number()?,
            pages: self.number()?,
            page_bytes: self.number()?,
            planes: self.number()?,
            tokens: self.number()?,
            heads: self.number()?..self.number()?,
            model_heads: self.number()?,
            planes_apart: self.flag()?,
            order: if self.flag()? { Order::TokensFirst } else { Order::HeadsFirst },
            page_stride: self.optional()?,
        };
        layout.check().ok().map(|()| layout)
    }

    fn open(&mut self) -> Option<Open> {
        let open = Open {
            direction: if self.flag()? { Direction::Pull } else { Direction::Push },
            layers: self.number()?,
            tag: self.optional()?.map(|tag| tag as u64),
            first_layer: self.optional()?,
            pool: self.text(MAX_NAME_BYTES)?,
            layout: self.layout()?,
            pages: {
                let count = self.at_most(MAX_PAGES)?;
                [self.pages(count)?, self.pages(count)?]
            },
        };
        open.layout.check_pages(&open.pages[0], "").ok().map(|()| open)
    }

    fn frame(&mut self, kind: u8) -> Option<(Key, Frame)> {
        let key = Key(self.number()? as u64);
        let frame = match kind {
            0 => Frame::Hello,
            1 if key.is_ours() && key >= Key::ours(1) => Frame::Open(self.open()?.into()),
            2 => Frame::Accept(self.layout()?),
            3 => Frame::Release(self.number()?),
            4 => Frame::Sending(self.number()?),
            5 => Frame::Done,
            6 => Frame::Refuse(self.text(MAX_CAUSE_BYTES)?),
            7 => Frame::GiveUp(self.text(MAX_CAUSE_BYTES)?),
            _ => return None,
        };
        self.0.is_empty().then_some((key, frame))
    }
}

impl Frame {
    pub(super) fn encode(&self, key: Key) -> Vec<u8> {
        let mut fields = Writer([&MAGIC[..], &[VERSION, 0], &key.0.to_le_bytes()].concat());
        let (kind, ()) = match self {
            Self::Hello => (0, ()),
            Self::Open(open) => (1, fields.open(open)),
            Self::Accept(layout) => (2, fields.layout(layout)),
            Self::Release(layers) => (3, fields.numbers([*layers])),
            Self::Sending(layers) => (4, fields.numbers([*layers])),
            Self::Done => (5, ()),
            Self::Refuse(cause) => (6, fields.text(cause)),
            Self::GiveUp(cause) => (7, fields.text(cause)),
        };
        fields.0[3] = kind;
        fields.0
    }

    /// Gives the key as the frame's sender has it. Any layout in the frame has been checked.
    pub(super) fn decode(bytes: &[u8]) -> Result<(Key, Self), String> {
        match bytes.strip_prefix(&MAGIC) {
            Some(&[VERSION, kind, ref fields @ ..]) => {
                Reader(fields).frame(kind).ok_or_else(|| "it sent a malformed frame".to_owned())
            }
            Some([version, _, ..]) => Err(format!(
                "its KV-cache protocol has version {version}, and ours {VERSION}; \
                 run the same release of Weftlink everywhere"
            )),
            _ => Err("it is no KV-cache agent; connect with the ticket of one".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_or_service_is_named() {
        let mut hello = Frame::Hello.encode(Key::default());
        assert_eq!(hello, b"KV\x01\0\0\0\0\0\0\0\0\0");
        hello[2] = 9;
        assert!(Frame::decode(&hello).unwrap_err().contains("version 9"));
        assert!(Frame::decode(b"GET /").unwrap_err().contains("no KV-cache agent"));
    }

    #[test]
    fn a_long_cause_is_cut_between_characters() {
        let bytes = Frame::GiveUp("€".repeat(999)).encode(Key(2));
        assert_eq!(Frame::decode(&bytes), Ok((Key(2), Frame::GiveUp("€".repeat(341)))));
    }
}
