//! The shared 64-bit objects. They are kept in memory only.

use std::collections::HashMap;

use super::table::{MOST_IN_ALL, MOST_OF_CLIENT};
use crate::lock::wire::{Head, Item, Operation};

#[derive(Default)]
pub(super) struct Objects {
    /// Each one's value, and the client that made it.
    values: HashMap<Box<str>, (u64, u64)>,
    made_by: HashMap<u64, usize>,
}

impl Objects {
    /// Gives the old value, or `None` if there is no such object.
    pub(super) fn apply(
        &mut self,
        operation: Operation,
        head: &Head,
        (name, operand): Item<'_>,
    ) -> Result<Option<u64>, String> {
        let Some((value, maker)) = self.values.get_mut(name) else {
            let made =
                (operation == Operation::Open).then(|| self.make(head.client, name, operand));
            return made.transpose();
        };
        let (old, maker) = (*value, *maker);
        match operation {
            Operation::Store => *value = operand,
            Operation::FetchAdd => *value = old.wrapping_add(operand),
            Operation::CompareSwap if old == head.owner => *value = operand,
            Operation::Remove => {
                self.values.remove(name);
                let others = self.made_by.remove(&maker).filter(|&count| count > 1);
                self.made_by.extend(others.map(|count| (maker, count - 1)));
            }
            _ => {}
        }
        Ok(Some(old))
    }

    fn make(&mut self, client: u64, name: &str, value: u64) -> Result<u64, String> {
        let made = self.made_by.get(&client).copied().unwrap_or(0);
        if made == MOST_OF_CLIENT || self.values.len() == MOST_IN_ALL {
            return Err(format!(
                "a client may make {MOST_OF_CLIENT} objects, and all clients {MOST_IN_ALL}; \
                 remove some, or use more servers"
            ));
        }
        self.made_by.insert(client, made + 1);
        self.values.insert(name.into(), (value, client));
        Ok(value)
    }
}
