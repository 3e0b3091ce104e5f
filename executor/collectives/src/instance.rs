//! Whether ranks mean the same collective (C5).

use millrace_ir::DType;
use millrace_ops::collective::{Collective, Kind};

use crate::proto::Instance;

pub(crate) const BROADCAST: &str = "Broadcast";

impl Instance {
    pub fn new(Collective { instance, kind }: Collective, dtype: DType) -> Self {
        Self {
            key: instance,
            kind: kind.name().into(),
            datatype: dtype.name().into(),
            reduction: kind.reduction().map_or("", |reduction| reduction.name()).into(),
            axis: kind.axis().unwrap_or(0) as u32,
            root: if let Kind::Broadcast { root } = kind { root as u32 } else { 0 },
        }
    }
}

/// Names the first field in which some rank's instance and shape differ from rank 0's, with both values.
pub(crate) fn disagreement(ranks: &[(&Instance, &[u64])]) -> Option<String> {
    let fields = |(instance, shape): (&Instance, &[u64])| {
        [
            ("kind of collective", instance.kind.clone()),
            ("collective to run next", format!("number {}", instance.key)),
            ("element type", instance.datatype.clone()),
            ("shape", format!("{shape:?}")),
            ("reduction", instance.reduction.clone()),
            ("axis", instance.axis.to_string()),
            ("root", instance.root.to_string()),
        ]
    };
    let rank = ranks.iter().position(|theirs| *theirs != ranks[0])?;
    let ((field, first), (_, other)) = fields(ranks[0]).into_iter().zip(fields(ranks[rank])).find(|(a, b)| a != b)?;
    Some(format!("the ranks disagree on the {field}: rank 0 has {first}, and rank {rank} has {other}"))
}
