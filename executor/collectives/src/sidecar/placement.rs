//! Which devices make a group.

use std::collections::{BTreeMap, HashSet};

use crate::proto::{Group, GroupId, Node, Presence};

fn address(node: &Node) -> &str {
    node.id.as_ref().map_or("", |id| &id.address)
}

/// A node, and the sidecars that it cannot reach.
type Candidate<'a> = (&'a Node, &'a [String]);

fn candidates(presences: &[Presence]) -> impl Iterator<Item = Candidate<'_>> {
    presences
        .iter()
        .filter_map(|presence| Some((presence.node.as_ref()?, &presence.unheard[..])))
        .filter(|(node, _)| !node.is_leaving)
}

fn are_in_touch(a: Candidate<'_>, b: Candidate<'_>) -> bool {
    let misses = |(_, unheard): Candidate<'_>, (other, _): Candidate<'_>| unheard.iter().any(|it| it == address(other));
    !misses(a, b) && !misses(b, a)
}

/// Whether all of a group's nodes and devices are as they were when it formed, and reach each other.
pub fn is_whole(group: &Group, presences: &[Presence]) -> bool {
    let nodes = group.nodes();
    let members: Vec<_> =
        candidates(presences).filter(|it| it.0.id.as_ref().is_some_and(|id| nodes.contains(id))).collect();
    let has_failed = |device| members.iter().any(|(node, _)| node.has_lost(device));
    members.len() == nodes.len()
        && !group.devices.iter().any(has_failed)
        && members.iter().all(|&a| members.iter().all(|&b| are_in_touch(a, b)))
}

/// Takes devices that the key's `other` groups lack, from nodes of one kind and build that reach each other.
///
/// GPUs come first, and one node's come before several nodes', since they have the quickest connections. Each key has
/// its own order of preference among nodes. So groups spread over the cluster, any leader chooses alike, and a group
/// that loses a node keeps the rest.
pub fn place<'a>(
    id: GroupId,
    size: usize,
    presences: &[Presence],
    others: impl IntoIterator<Item = &'a Group>,
) -> Result<Group, String> {
    let taken: HashSet<_> = others.into_iter().flat_map(|group| &group.devices).collect();
    let free = |node: &Node| Vec::from_iter(node.working_devices().filter(|device| !taken.contains(device)));
    let mut classes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for candidate @ (node, _) in candidates(presences).filter(|(node, _)| !free(node).is_empty()) {
        classes.entry((node.device_kind == "cpu", &node.device_kind, &node.build)).or_default().push(candidate);
    }
    let mut most = 0;
    for class in classes.values_mut() {
        class.sort_by_cached_key(|(node, _)| {
            (free(node).len() < size, *blake3::hash(format!("{} {}", id.key, address(node)).as_bytes()).as_bytes())
        });
        for first in 0..class.len() {
            let mut devices = Vec::new();
            let mut chosen: Vec<Candidate<'_>> = Vec::new();
            for &candidate in class[first..].iter().chain(&class[..first]) {
                if devices.len() < size && chosen.iter().chain([&candidate]).all(|&it| are_in_touch(it, candidate)) {
                    chosen.push(candidate);
                    devices.extend(free(candidate.0));
                }
            }
            most = most.max(devices.len());
            if devices.len() >= size {
                devices.truncate(size);
                // Ranks follow from the devices alone, whatever the order in which they joined.
                devices.sort_by_key(|device| (device.node().address, device.index));
                let device_kind = chosen[0].0.device_kind.clone();
                return Ok(Group { id: Some(id), device_kind, devices, node_count: chosen.len() as u32 });
            }
        }
    }
    let live: usize = candidates(presences).map(|(node, _)| node.working_devices().count()).sum();
    let usable = format!(", of which only {most} are of one kind, run one build of millrace and reach each other");
    Err(format!("it needs {size} devices, and the cluster has {live} live{}", if most < live { &usable } else { "" }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::NodeId;

    fn presence(name: &str, kind: &str, device_count: u32, unheard: &[&str]) -> Presence {
        let id = Some(NodeId { address: name.into(), incarnation: 1 });
        let node = Node { id, device_kind: kind.into(), device_count, ..Node::default() };
        Presence { node: Some(node), unheard: unheard.iter().map(|&it| it.into()).collect() }
    }

    fn ranks(key: usize, size: usize, presences: &[Presence]) -> Result<String, String> {
        let group = place(GroupId { key: key.to_string(), epoch: 1 }, size, presences, [])?;
        assert!(is_whole(&group, presences));
        Ok(group.devices.iter().map(|device| device.node().address).collect())
    }

    #[test]
    fn groups_spread_and_keep_their_survivors() {
        let all = ["a", "b", "c", "d"].map(|name| presence(name, "cpu", 1, &[]));
        let groups: Vec<_> = (0..100).map(|key| ranks(key, 2, &all).unwrap()).collect();
        assert!(["ab", "ac", "ad", "bc", "bd", "cd"].iter().all(|pair| groups.iter().any(|group| group == pair)));
        for (key, before) in groups.iter().enumerate() {
            let after = ranks(key, 2, &all[..3]).unwrap();
            assert!(before.chars().all(|node| node == 'd' || after.contains(node)), "{before} became {after}");
        }
    }

    #[test]
    fn groups_share_no_device_skip_failed_ones_and_stay_within_a_node_where_they_can() {
        let mut nodes = [presence("a", "cuda", 4, &[]), presence("b", "cuda", 3, &[]), presence("c", "cuda", 2, &[])];
        let whole = place(GroupId::default(), 4, &nodes, []).unwrap();
        nodes[0].node.as_mut().unwrap().failed_devices = vec![1];
        assert!(!is_whole(&whole, &nodes));
        for key in 0..20 {
            let mut groups = Vec::new();
            while let Ok(group) = place(GroupId { key: key.to_string(), epoch: 1 }, 2, &nodes, &groups) {
                assert!(is_whole(&group, &nodes) && !groups.iter().any(|other| group.overlaps(other)));
                groups.push(group);
            }
            assert_eq!(Vec::from_iter(groups.iter().map(|group| group.node_count)), [1, 1, 1, 2]);
        }
    }

    #[test]
    fn members_are_alike_and_reach_each_other() {
        let mixed = [presence("a", "cpu", 1, &[]), presence("b", "cuda", 2, &[]), presence("c", "cpu", 1, &[])];
        let split = [presence("a", "cpu", 1, &["b", "c"]), presence("b", "cpu", 1, &[]), presence("c", "cpu", 1, &[])];
        for key in 0..20 {
            assert_eq!(ranks(key, 2, &mixed).unwrap(), "bb");
            assert_eq!(ranks(key, 2, &split).unwrap(), "bc");
        }
        assert!(ranks(0, 3, &mixed).unwrap_err().contains("has 4 live, of which only 2"));
    }
}
