//! What a client and a server say. All numbers are little-endian words of 64 bits, and a string of
//! bytes is its length and then itself.
//!
//! | Where | From the client | From the server |
//! | --- | --- | --- |
//! | At the door | The version, and the communicator's id | An answer: the proxy's address |
//! | With the proxy | | An answer: the longest queue |
//! | | The [`Roster`] | An empty answer |
//! | For each collective | An [`Order`], and the terms of two loans | A report: nothing, or an error |
//!
//! An answer is 0 and its contents, or 1 and an error.

use weftlink_collectives::{Blocks, Call, DataType, Kind, Op, Order, Reduction};
use weftlink_engine::{Address, Error, Lent, PeerName, Result};

pub(crate) const VERSION: usize = 1;

/// The tag of every message but a report.
pub(crate) const TALK: u64 = u64::MAX;
/// More than the address of an endpoint with every backend and the most devices.
pub(crate) const MAX_ANSWER_BYTES: usize = 64 << 10;
pub(crate) const MAX_ROSTER_BYTES: usize = 64 << 20;
const WORD: usize = size_of::<usize>();

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn words(mut self, words: &[usize]) -> Self {
        self.0.extend(bytemuck::cast_slice(words));
        self
    }

    fn string(mut self, bytes: &[u8]) -> Self {
        self = self.words(&[bytes.len()]);
        self.0.extend(bytes);
        self
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn words<const N: usize>(&mut self) -> Option<[usize; N]> {
        Some(bytemuck::pod_read_unaligned(self.0.split_off(..N * WORD)?))
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let [len] = self.words()?;
        self.0.split_off(..len)
    }
}

fn malformed(what: &str) -> Error {
    Error::Malformed(format!("{what} is malformed; run the same release of Weftlink everywhere"))
}

pub(crate) fn write_hello(communicator: u32) -> Vec<u8> {
    Writer::default().words(&[VERSION, communicator as usize]).0
}

pub(crate) fn read_hello(bytes: &[u8]) -> Result<u32> {
    let mut reader = Reader(bytes);
    match (reader.words(), reader.words()) {
        (Some([VERSION]), Some([id])) => id.try_into().map_err(|_| malformed("a greeting")),
        (Some([version]), _) if version != VERSION => Err(Error::Malformed(format!(
            "it has version {VERSION} of the protocol, and its client version {version}; \
             run the same release of Weftlink everywhere"
        ))),
        _ => Err(malformed("a greeting")),
    }
}

pub(crate) fn write_answer(answer: Result<&[u8], &Error>) -> Vec<u8> {
    match answer {
        Ok(contents) => [&[0; WORD], contents].concat(),
        Err(error) => [&1usize.to_le_bytes()[..], &error.to_bytes()].concat(),
    }
}

pub(crate) fn read_answer(sender: PeerName, bytes: &[u8]) -> Result<&[u8]> {
    let mut reader = Reader(bytes);
    match reader.words() {
        Some([0]) => Ok(reader.0),
        _ => Err(read_error(sender, reader.0)),
    }
}

pub(crate) fn read_error(sender: PeerName, bytes: &[u8]) -> Error {
    Error::from_bytes(sender, bytes).unwrap_or_else(|| malformed("an answer"))
}

pub(crate) fn read_word(bytes: &[u8]) -> Result<usize> {
    bytemuck::try_pod_read_unaligned(bytes).map_err(|_| malformed("an answer"))
}

/// The ranks of a communicator, as one of them tells its proxy.
pub(crate) struct Roster {
    pub(crate) rank: usize,
    pub(crate) members: Vec<Member>,
}

pub(crate) struct Member {
    pub(crate) job_rank: usize,
    pub(crate) host: usize,
    pub(crate) proxy: Address,
}

impl Roster {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let add = |writer: Writer, member: &Member| {
            writer.words(&[member.job_rank, member.host]).string(&member.proxy.to_bytes())
        };
        self.members.iter().fold(Writer::default().words(&[self.rank]), add).0
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = |mut reader: Reader<'_>| {
            let ([rank], mut members) = (reader.words()?, Vec::new());
            while !reader.0.is_empty() {
                let [job_rank, host] = reader.words()?;
                members.push(Member {
                    job_rank,
                    host,
                    proxy: Address::from_bytes(reader.string()?).ok()?,
                });
            }
            (rank < members.len()).then_some(Self { rank, members })
        };
        read(Reader(bytes)).ok_or_else(|| malformed("a list of ranks"))
    }
}

pub(crate) fn max_order_bytes(ranks: usize) -> usize {
    (16 + 4 * ranks) * WORD + 2 * Lent::MAX_TERMS_BYTES
}

/// The operation is a built-in one, or none.
pub(crate) fn write_order(order: &Order, terms: [&[u8]; 2]) -> Vec<u8> {
    let Order { number, call, algorithm, segment, blocks: (ref sides, unit) } = *order;
    let reduction = match call.reduction {
        Reduction::BuiltIn(data_type, op) => [1, data_type as usize, op as usize],
        Reduction::Widened(data_type, op) => [2, data_type as usize, op as usize],
        _ => [0; 3],
    };
    let mut writer = (Writer::default())
        .words(&[number as usize, call.kind as usize, call.root, call.count, call.mapped.into()])
        .words(&reduction)
        .words(&[algorithm, segment, unit]);
    for (side, terms) in sides.iter().zip(terms) {
        writer = writer.string(terms).words(&[side.ranges().len()]);
        writer =
            side.ranges().iter().fold(writer, |it, block| it.words(&[block.len(), block.start]));
    }
    writer.0
}

pub(crate) fn read_order(bytes: &[u8]) -> Result<(Order, [&[u8]; 2])> {
    fn side<'a>(reader: &mut Reader<'a>) -> Option<(&'a [u8], Blocks)> {
        let (terms, [count]) = (reader.string()?, reader.words()?);
        let blocks = (0..count).map(|_| reader.words().map(|[len, start]| (len, start)));
        let (lens, starts): (Vec<_>, Vec<_>) = blocks.collect::<Option<_>>()?;
        Some((terms, Blocks::at(&lens, &starts).ok()?))
    }
    let read = || {
        let mut reader = Reader(bytes);
        let [number, kind, root, count, mapped] = reader.words()?;
        let [family, data_type, op] = reader.words()?;
        let (data_type, op) = (*DataType::ALL.get(data_type)?, *Op::ALL.get(op)?);
        let reductions =
            [Reduction::None, Reduction::BuiltIn(data_type, op), Reduction::Widened(data_type, op)];
        let (kind, reduction) = (*Kind::ALL.get(kind)?, *reductions.get(family)?);
        let call = Call { kind, reduction, root, count, mapped: mapped != 0 };
        let [algorithm, segment, unit] = reader.words()?;
        let ((source, input), (target, output)) = (side(&mut reader)?, side(&mut reader)?);
        let order = Order {
            number: number as u64,
            call,
            algorithm,
            segment,
            blocks: ([input, output], unit),
        };
        reader.0.is_empty().then_some((order, [source, target]))
    };
    read().ok_or_else(|| malformed("an order"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::an_order;

    #[test]
    fn an_order_has_the_layout_of_version_1() {
        let bytes = write_order(&an_order(), [b"12345678", b""]);
        let terms = usize::from_le_bytes(*b"12345678");
        let words = [7, 14, 0, 99, 0, 1, 10, 3, 1, 1 << 17, 4, 8, terms, 2, 5, 10, 3, 0, 0, 0];
        assert_eq!((VERSION, &bytes[..]), (1, bytemuck::cast_slice::<usize, u8>(&words)));
        assert_eq!(read_order(&bytes).unwrap(), (an_order(), [&b"12345678"[..], b""]));
        assert!((0..bytes.len()).all(|len| read_order(&bytes[..len]).is_err()));
    }

    #[test]
    fn another_version_is_named() {
        assert_eq!(read_hello(&write_hello(5)).unwrap(), 5);
        let error = read_hello(&2usize.to_le_bytes()).unwrap_err().to_string();
        assert!(error.contains("version 1") && error.contains("version 2"), "{error}");
    }
}
