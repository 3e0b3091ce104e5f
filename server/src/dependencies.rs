//! Topological order, for models that call others and for an ensemble's steps.

/// Orders the indices of `needs` so that each follows those that it lists. The error is a cycle, which ends as it starts.
pub fn dependency_order(needs: &[Vec<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let (mut order, mut is_placed, mut was_seen) = (Vec::new(), vec![false; needs.len()], vec![false; needs.len()]);
    for start in 0..needs.len() {
        let mut path = Vec::from_iter((!is_placed[start]).then_some(start));
        while let Some(&last) = path.last() {
            was_seen[last] = true;
            match needs[last].iter().copied().find(|&other| !is_placed[other]) {
                Some(other) if was_seen[other] => {
                    return Err(path.into_iter().skip_while(|&it| it != other).chain([other]).collect());
                }
                Some(other) => path.push(other),
                None => {
                    is_placed[last] = true;
                    order.extend(path.pop());
                }
            }
        }
    }
    Ok(order)
}
