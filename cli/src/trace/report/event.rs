//! One event, as a line that Babeltrace printed.

use std::ops::Range;

use weftlink_tracing::events::EVENTS;
use weftlink_tracing::{Description, Origin, PROVIDER};

/// It is filled again for each line, so that reading allocates nothing.
pub(super) struct Event {
    /// Nanoseconds since 1970.
    pub(super) time: i64,
    pub(super) description: &'static Description,
    pub(super) origin: Origin,
    line: String,
    /// Where each field's name and value are.
    fields: Vec<(Range<usize>, Range<usize>)>,
}

/// Names a packet within a job: its sender, its receiver and its sequence number.
pub(super) type Packet = (i64, i64, u32);

impl Event {
    pub(super) fn blank() -> Self {
        let (line, fields) = (String::new(), Vec::new());
        Self { time: 0, description: &EVENTS[0], origin: Origin::default(), line, fields }
    }

    /// Reads `[SECONDS] HOST weftlink:NAME: { CONTEXT }, { job = 0x1, rank = 0, ... }`. Gives `None`
    /// for any other line, such as another provider's event.
    pub(super) fn parse(&mut self, line: &str) -> Option<()> {
        let (head, _) = line.split_once(": ")?;
        let name = head.rsplit(' ').next()?.strip_prefix(PROVIDER)?.strip_prefix(':')?;
        self.description = EVENTS.iter().find(|event| event.name == name)?;
        let (seconds, fraction) = head.strip_prefix('[')?.split_once(']')?.0.split_once('.')?;
        let (seconds, fraction) = (seconds.parse::<u32>().ok()?, fraction.parse::<u32>().ok()?);
        self.time = i64::from(seconds) * 1_000_000_000 + i64::from(fraction);

        self.line.clear();
        self.line.push_str(&line[line.find("{ job = ")?..]);
        self.fields.clear();
        let bytes = self.line.as_bytes();
        let find = |from: usize, ends: &[u8]| {
            Some(from + bytes.get(from..)?.iter().position(|byte| ends.contains(byte))?)
        };
        let mut at = 0;
        while matches!(bytes.get(at..at + 2)?, b"{ " | b", ") {
            let name = at + 2..find(at + 2, b" ")?;
            let start = name.end + " = ".len();
            if bytes.get(name.end..start)? != b" = " {
                return None;
            }
            if bytes.get(start) == Some(&b'"') {
                at = find(start + 1, b"\"\\")?;
                while bytes[at] == b'\\' {
                    at = find(at + 2, b"\"\\")?;
                }
                self.fields.push((name, start + 1..at));
                at += 1;
            } else {
                at = find(start, b", ")?;
                self.fields.push((name, start..at));
            }
        }
        self.origin = Origin { job: self.find("job")?, rank: self.find("rank")?.cast_signed() };
        Some(())
    }

    pub(super) fn name(&self) -> &'static str {
        self.description.name
    }

    /// A field as it was printed, without its quotes. It is empty if the event lacks it.
    pub(super) fn raw(&self, name: &str) -> &str {
        let is_it = |place: &Range<usize>| self.line.as_bytes()[place.clone()] == *name.as_bytes();
        let found = self.fields.iter().find(|(place, _)| is_it(place));
        found.map_or("", |(_, value)| &self.line[value.clone()])
    }

    /// A text, without Babeltrace's escapes of punctuation. Control characters stay escaped.
    pub(super) fn text(&self, name: &str) -> String {
        let (mut text, mut characters) = (String::new(), self.raw(name).chars().peekable());
        while let Some(character) = characters.next() {
            let escaped = characters.next_if(|next| character == '\\' && "\\\"'?".contains(*next));
            text.push(escaped.unwrap_or(character));
        }
        text
    }

    pub(super) fn find(&self, name: &str) -> Option<u64> {
        let text = self.raw(name);
        match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => text.parse().or_else(|_| text.parse().map(i64::cast_unsigned)).ok(),
        }
    }

    /// A number, or 0 if the event lacks it.
    pub(super) fn number(&self, name: &str) -> u64 {
        self.find(name).unwrap_or(0)
    }

    pub(super) fn peer(&self) -> i64 {
        self.number("peer").cast_signed()
    }

    /// The packet that this rank is sending.
    pub(super) fn outgoing(&self) -> Packet {
        (self.origin.rank, self.peer(), self.number("sequence") as u32)
    }

    /// The packet that has come to this rank.
    pub(super) fn incoming(&self) -> Packet {
        (self.peer(), self.origin.rank, self.number("sequence") as u32)
    }

    /// Whether it is the start or the arrival of the first packet of a message.
    pub(super) fn announces(&self) -> bool {
        self.name().starts_with("eager_") || self.raw("kind") == "offer"
    }

    /// What it is called on a timeline.
    pub(super) fn title(&self) -> &str {
        let named = Some(self.raw(Description::TITLE_FIELD)).filter(|title| !title.is_empty());
        named.unwrap_or(self.description.title())
    }
}

#[cfg(test)]
impl Event {
    /// An event of job 1 at `micros`, with these fields after its rank.
    pub(super) fn made(micros: u64, name: &str, rank: i64, fields: &str) -> Self {
        let time = format!("{}.{:09}", micros / 1_000_000, micros % 1_000_000 * 1000);
        let mut event = Self::blank();
        let line = format!("[{time}] weftlink:{name}: {{ job = 0x1, rank = {rank}, {fields} }}");
        event.parse(&line).unwrap();
        event
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = concat!(
        r#"[1798209868.876119039] node weftlink:error: { cpu_id = 1 }, { procname = "a: b" }, "#,
        r#"{ job = 0xF5, rank = -7, peer = 1, cause = "a \"q\", x = 1 }\n\\ é\?", request = 0x3 }"#
    );

    #[test]
    fn a_text_may_look_like_fields() {
        let mut event = Event::blank();
        event.parse(LINE).unwrap();
        assert_eq!((event.time, event.name()), (1_798_209_868_876_119_039, "error"));
        assert_eq!(event.origin, Origin { job: 0xf5, rank: -7 });
        assert_eq!(event.text("cause"), r#"a "q", x = 1 }\n\ é?"#);
        assert_eq!((event.number("request"), event.find("x")), (3, None));
    }

    #[test]
    fn a_line_that_is_cut_or_foreign_is_no_event() {
        let mut event = Event::blank();
        for (end, _) in LINE.char_indices() {
            assert_eq!(event.parse(&LINE[..end]), None, "{}", &LINE[..end]);
        }
        assert_eq!(event.parse(&LINE.replace("weftlink:", "other:")), None);
        assert_eq!(event.parse(&LINE.replace(":error", ":later")), None);
    }
}
