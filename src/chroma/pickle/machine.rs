//! Reads a pickle as data. A class is only ever a name here: nothing is imported, and nothing is called.
//!
//! This is written by hand because a torn pickle must yield the entries before the tear, which a parser that returns a
//! value or an error cannot do.

use std::io::{BufRead, Read};
use std::sync::Arc;

use crate::chroma::header::MAX_SLOTS;
use crate::chroma::{Flaw, require};

/// SQLite stores no longer id.
const MAX_STRING: usize = 1_000_000_000;
/// Up to here a string gets its memory at once, and beyond only as it is really read.
const SHORT_STRING: usize = 1 << 16;
const MAX_STACK: usize = 1 << 20;
const MAX_DICTS: usize = 64;
const MAX_PROTOCOL: u8 = 5;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    None,
    Int(i64),
    Str(Arc<str>),
    /// An index into [`Machine::dicts`].
    Dict(usize),
    /// A class by its name, or an instance of it that has no state yet.
    Class(Arc<str>),
    /// An instance, with the index of the dict that is its state.
    Instance(Arc<str>, usize),
    Mark,
    /// A value that no index pickle needs the content of.
    Other,
}

#[derive(Default)]
pub struct Machine {
    /// Every dict so far, in the order in which they were opened.
    pub dicts: Vec<Vec<(Item, Item)>>,
    /// After a failure, the entries that were read and not yet put into their dict.
    pub stack: Vec<Item>,
    /// Whether the input ended early, as opposed to holding something wrong.
    pub ran_out: bool,
    memo: Vec<Item>,
    entries: u64,
    scratch: Vec<u8>,
}

impl Machine {
    /// Runs to the STOP opcode, and returns the pickled value.
    pub fn run(&mut self, input: &mut impl BufRead) -> Result<Item, Flaw> {
        loop {
            let [opcode] = self.take(input)?;
            if opcode == b'.' {
                require!(input.fill_buf().is_ok_and(<[u8]>::is_empty), "the pickle goes on after its end");
                return self.pop();
            }
            if let Some(item) = self.step(opcode, input)? {
                require!(self.stack.len() < MAX_STACK, "the pickle nests without end");
                self.stack.push(item);
            }
        }
    }

    fn step(&mut self, opcode: u8, input: &mut impl BufRead) -> Result<Option<Item>, Flaw> {
        Ok(Some(match opcode {
            b'X' | 0x8c => {
                let len = self.number(input, opcode == b'X')?;
                Item::Str(self.string(input, len)?)
            }
            b'J' => Item::Int(i32::from_le_bytes(self.take(input)?).into()),
            b'K' => Item::Int(u8::from_le_bytes(self.take(input)?).into()),
            b'M' => Item::Int(u16::from_le_bytes(self.take(input)?).into()),
            0x8a => {
                let len = self.number(input, false)?;
                let bytes = self.bytes(input, len)?;
                let sign = if bytes.last().is_some_and(|last| last & 0x80 != 0) { -1 } else { 0 };
                let value =
                    bytes.iter().rev().try_fold(sign, |sum: i64, &byte| sum.checked_mul(256)?.checked_add(byte.into()));
                value.map_or(Item::Other, Item::Int)
            }
            b'N' => Item::None,
            b'(' => Item::Mark,
            b')' | b']' | 0x88 | 0x89 => Item::Other,
            b'G' => self.take::<8>(input).map(|_| Item::Other)?,
            b'}' => {
                require!(self.dicts.len() < MAX_DICTS, "the pickle holds more dicts than an index has");
                self.dicts.push(Vec::new());
                Item::Dict(self.dicts.len() - 1)
            }
            b'h' | b'j' => {
                let at = self.number(input, opcode == b'j')?;
                self.memo.get(at).cloned().ok_or_else(|| damaged("refers to a value that it never held"))?
            }
            b'c' => {
                self.line(input)?;
                Item::Class(self.line(input)?)
            }
            0x93 | 0x81 | b'b' => match (opcode, self.pop()?, self.pop()?) {
                (0x93, Item::Str(name), Item::Str(_)) | (0x81, Item::Other, Item::Class(name)) => Item::Class(name),
                (b'b', Item::Dict(state), Item::Class(name)) => Item::Instance(name, state),
                _ => return Err(damaged("builds an object that is no index")),
            },
            _ => return self.housekeeping(opcode, input).map(|()| None),
        }))
    }

    /// The opcodes that push nothing.
    fn housekeeping(&mut self, opcode: u8, input: &mut impl BufRead) -> Result<(), Flaw> {
        match opcode {
            0x80 => match self.take(input)? {
                [protocol] if (MAX_PROTOCOL + 1..16).contains(&protocol) && self.dicts.is_empty() => {
                    return Err(Flaw::Unknown(format!(
                        "the pickle uses protocol {protocol}; palacefs knows {MAX_PROTOCOL}"
                    )));
                }
                [protocol] => {
                    require!(protocol <= MAX_PROTOCOL, "the pickle names no protocol");
                }
            },
            0x95 => drop(self.take::<8>(input)?),
            0x94 | b'q' | b'r' => {
                let at = if opcode == 0x94 { self.memo.len() } else { self.number(input, opcode == b'r')? };
                let top = self.stack.last().cloned().ok_or_else(|| damaged("remembers a value that is not there"))?;
                // Python remembers each value once, in order, so the memo cannot outgrow the values that were read.
                let values = self.stack.len() as u64 + 2 * self.entries + 16;
                require!(at == self.memo.len() && at as u64 <= values, "the pickle's memo is out of order");
                self.memo.push(top);
            }
            b's' => self.set_items(self.stack.len().saturating_sub(2), 0)?,
            b'u' => {
                let mark = self.stack.iter().rposition(|item| *item == Item::Mark);
                self.set_items(mark.ok_or_else(|| damaged("closes a batch that it never opened"))?, 1)?;
            }
            b'R' | b'i' | b'o' => return Err(damaged("asks for code to be run, which an index never does")),
            _ => return Err(damaged(&format!("holds the byte {opcode:#04x} where an opcode belongs"))),
        }
        Ok(())
    }

    /// Moves the stack from `from`, less `skip` items, into the dict that lies below it.
    fn set_items(&mut self, from: usize, skip: usize) -> Result<(), Flaw> {
        let Some(&Item::Dict(dict)) = from.checked_sub(1).and_then(|below| self.stack.get(below)) else {
            return Err(damaged("sets items on something that is no dict"));
        };
        let count = self.stack.len() - from - skip;
        self.entries += count as u64 / 2;
        require!(count.is_multiple_of(2), "the pickle has a key without a value");
        require!(self.entries <= 3 * MAX_SLOTS + 16, "the pickle holds more entries than an index can");
        let mut items = self.stack.drain(from..).skip(skip);
        self.dicts[dict].extend(std::iter::from_fn(|| items.next().zip(items.next())));
        Ok(())
    }

    fn pop(&mut self) -> Result<Item, Flaw> {
        self.stack.pop().ok_or_else(|| damaged("uses a value that is not there"))
    }

    fn take<const N: usize>(&mut self, input: &mut impl BufRead) -> Result<[u8; N], Flaw> {
        let mut bytes = [0; N];
        input.read_exact(&mut bytes).map(|()| bytes).map_err(|_| self.cut_short())
    }

    fn number(&mut self, input: &mut impl BufRead, wide: bool) -> Result<usize, Flaw> {
        Ok(if wide { u32::from_le_bytes(self.take(input)?) as usize } else { self.take::<1>(input)?[0].into() })
    }

    fn bytes(&mut self, input: &mut impl BufRead, len: usize) -> Result<&[u8], Flaw> {
        require!(len <= MAX_STRING, "the pickle announces a string of {len} bytes");
        self.scratch.resize(len.min(SHORT_STRING), 0);
        let mut read = input.read_exact(&mut self.scratch);
        if len > SHORT_STRING {
            read = read.and_then(|()| input.take((len - SHORT_STRING) as u64).read_to_end(&mut self.scratch).map(drop));
        }
        if read.is_err() || self.scratch.len() < len {
            return Err(self.cut_short());
        }
        Ok(&self.scratch)
    }

    fn string(&mut self, input: &mut impl BufRead, len: usize) -> Result<Arc<str>, Flaw> {
        std::str::from_utf8(self.bytes(input, len)?)
            .map(Arc::from)
            .map_err(|_| damaged("holds a string that is not UTF-8"))
    }

    fn line(&mut self, input: &mut impl BufRead) -> Result<Arc<str>, Flaw> {
        let mut line = Vec::new();
        while let [byte @ ..=9 | byte @ 11..] = self.take(input)? {
            require!(line.len() < 256, "the pickle names a class without end");
            line.push(byte);
        }
        Ok(String::from_utf8_lossy(&line).into())
    }

    fn cut_short(&mut self) -> Flaw {
        self.ran_out = true;
        super::cut_short()
    }
}

fn damaged(what: &str) -> Flaw {
    Flaw::Damaged(format!("the pickle {what}"))
}
