//! One rank's symbolic memory, and the rules that its steps have to keep.

use std::ops::Range;

use super::values::{Forest, Value};
use crate::plan::{Buffer, Span, Steps};

pub(super) type Cells = Range<usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Send { to: usize, data: Span },
    Receive { from: usize, into: Span, with: Option<Span> },
    Copy { from: Span, into: Span },
    Reduce { into: Span, left: Span, right: Span },
}

impl Steps for Vec<Step> {
    fn send(&mut self, to: usize, data: Span) {
        self.push(Step::Send { to, data });
    }

    fn receive(&mut self, from: usize, into: Span) {
        self.push(Step::Receive { from, into, with: None });
    }

    fn receive_reduce(&mut self, from: usize, into: Span, with: Span) {
        self.push(Step::Receive { from, into, with: Some(with) });
    }

    fn copy(&mut self, from: Span, into: Span) {
        self.push(Step::Copy { from, into });
    }

    fn reduce(&mut self, into: Span, left: Span, right: Span) {
        self.push(Step::Reduce { into, left, right });
    }
}

#[cfg(test)]
impl Step {
    pub(super) fn replay(self, steps: &mut dyn Steps) {
        match self {
            Self::Send { to, data } => steps.send(to, data),
            Self::Receive { from, into, with: None } => steps.receive(from, into),
            Self::Receive { from, into, with: Some(with) } => {
                steps.receive_reduce(from, into, with)
            }
            Self::Copy { from, into } => steps.copy(from, into),
            Self::Reduce { into, left, right } => steps.reduce(into, left, right),
        }
    }
}

/// A message that is under way.
pub(super) struct Message {
    pub(super) peer: usize,
    pub(super) read: Cells,
    /// `None` for a send.
    pub(super) written: Option<Cells>,
    pub(super) reduces: bool,
    pub(super) is_matched: bool,
}

pub(super) struct Machine {
    /// A cell is one element. `None` has never been written.
    pub(super) memory: Vec<Option<Value>>,
    /// Where the input, the output and the scratch buffer lie in it.
    pub(super) buffers: [Cells; 3],
    pub(super) element: usize,
    pub(super) messages: Vec<Message>,
}

fn overlap(a: &Cells, b: &Cells) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl Machine {
    pub(super) fn cells(&self, span: Span) -> Result<Cells, String> {
        let (buffer, element) = (&self.buffers[span.buffer as usize], self.element);
        if !span.offset.is_multiple_of(element) || !span.len.is_multiple_of(element) {
            return Err(format!("{span:?} cuts an element"));
        } else if span.offset + span.len > buffer.len() * element {
            return Err(format!("{span:?} is out of bounds"));
        }
        let start = buffer.start + span.offset / element;
        Ok(start..start + span.len / element)
    }

    /// Checks a step against itself and the messages under way, and returns its cells.
    fn claim<const N: usize>(
        &self,
        read: [Span; N],
        written: Option<Span>,
    ) -> Result<([Cells; N], Cells), String> {
        if written.is_some_and(|span| span.buffer == Buffer::Input) {
            return Err("it writes the input".to_owned());
        } else if written.is_some_and(|span| read.iter().any(|other| other.len != span.len)) {
            return Err("its operands differ in length".to_owned());
        }
        let written = written.map_or(Ok(0..0), |span| self.cells(span))?;
        read.iter().try_for_each(|&span| self.cells(span).map(drop))?;
        let read = read.map(|span| self.cells(span).unwrap_or_default());
        if read.iter().any(|read| *read != written && overlap(read, &written)) {
            return Err("it overlaps itself".to_owned());
        }
        let races = |message: &Message| {
            let touched = || read.iter().chain([&written]);
            overlap(&message.read, &written)
                || message.written.as_ref().is_some_and(|it| touched().any(|own| overlap(own, it)))
        };
        if self.messages.iter().any(races) {
            return Err("it races with a message".to_owned());
        }
        Ok((read, written))
    }

    pub(super) fn read(&self, cells: Cells) -> Result<Vec<Value>, String> {
        let values: Option<_> = self.memory[cells].iter().copied().collect();
        values.ok_or_else(|| "it reads what has not been written".to_owned())
    }

    pub(super) fn write(&mut self, cells: Cells, values: &[Value]) {
        self.memory[cells].iter_mut().zip(values).for_each(|(cell, value)| *cell = Some(*value));
    }

    /// Does a local step, or starts a message.
    pub(super) fn take(&mut self, step: Step, forest: &mut Forest) -> Result<(), String> {
        let (peer, ([read], written)) = match step {
            Step::Copy { from, into } if self.cells(from)? == self.cells(into)? => return Ok(()),
            Step::Copy { from, into } => {
                let ([from], into) = self.claim([from], Some(into))?;
                self.write(into, &self.read(from)?);
                return Ok(());
            }
            Step::Reduce { into, left, right } => {
                let ([left, right], into) = self.claim([left, right], Some(into))?;
                self.write(into, &combine(forest, &self.read(left)?, &self.read(right)?)?);
                return Ok(());
            }
            Step::Send { to, data } => (to, self.claim([data], None)?),
            Step::Receive { from, into, with } => {
                (from, self.claim([with.unwrap_or(into)], Some(into))?)
            }
        };
        let written = matches!(step, Step::Receive { .. }).then_some(written);
        let reduces = matches!(step, Step::Receive { with: Some(_), .. });
        self.messages.push(Message { peer, read, written, reduces, is_matched: false });
        Ok(())
    }
}

pub(super) fn combine(
    forest: &mut Forest,
    left: &[Value],
    right: &[Value],
) -> Result<Vec<Value>, String> {
    let pair = |(left, right): (&Value, &Value)| {
        if left.element != right.element {
            return Err(format!("it combines elements {} and {}", left.element, right.element));
        }
        Ok(Value { tree: forest.combine(left.tree, right.tree), ..*left })
    };
    left.iter().zip(right).map(pair).collect()
}
