//! Small graphs whose regions are known.

use super::*;

#[test]
fn a_diamond_is_not_merged_into_a_cycle() {
    let split = Case::of("A x; B A; c A; D B c", "D").place(&EAGER);
    assert_eq!(split.regions(), "cuda: A B | cpu: c | cuda: D");
    assert_eq!(split.transfers(), ["A", "c"]);
    let whole = Case::of("A x; B A; C A; D B C", "D").place(&EAGER);
    assert_eq!(
        (whole.regions().as_str(), whole.transfers(), whole.copies()),
        ("cuda: A B C D", vec![], vec!["x", "D"])
    );
}

#[test]
fn only_one_pair_of_a_crossing_merges() {
    let placed = Case::of("A1 x; b1 x; A2 A1 b1; b2 A1 b1", "A2 b2").place(&EAGER);
    assert_eq!(placed.regions(), "cpu: b1 | cuda: A1 A2 | cpu: b2");
}

#[test]
fn ten_nodes_make_four_regions() {
    let case = Case::of("N0 x; N1 x; N2 N0 N1; n3 x; n4 n3; N5 N2 n4; n6 N5; N7 N5; N8 n6 N7; N9 N8", "N9");
    assert_eq!(case.place(&EAGER).regions(), "cpu: n3 n4 | cuda: N0 N1 N2 N5 N7 | cpu: n6 | cuda: N8 N9");
}

#[test]
fn neighbours_merge_across_the_other_devices_work() {
    assert_eq!(Case::of("a x; B x; c a B", "c").place(&EAGER).regions(), "cuda: B | cpu: a c");
}

#[test]
fn independent_regions_of_different_devices_need_not_wait() {
    let placed = Case::of("A x; b A; c x; D c", "b D").place(&EAGER);
    assert_eq!(placed.regions(), "cuda: A | cpu: c | cuda: D | cpu: b");
    let needs: Vec<_> = placed.plan.root.regions.iter().map(|region| region.needs.as_slice()).collect();
    assert_eq!(needs, [&[][..], &[], &[0, 1], &[0, 1]]);
}

#[test]
fn a_program_that_suits_the_gpu_is_one_region_however_small_or_scattered() {
    assert_eq!(Case::of("A x; B x", "A B x").place(&REALISTIC).regions(), "cuda: A B");
}

fn choice(op: &str, threshold: f32) -> Case {
    let branch = |text, output| json!({"ops": nodes(text), "outputs": [output]});
    let mut ops = nodes(r#"A x; e A; c = ReduceMax(e){"keepdims": 0}; test = Greater(c,limit); y = If(test); D A y"#);
    ops[4]["attributes"] = json!({"then_branch": branch("T A; t T", "t"), "else_branch": branch("f A; F f A", "F")});
    let limit = constant("limit", "FP32", &[], json!([threshold]));
    Case::new(&[4, 8], &[limit], ops, "D").keeping_on_cpu("ReduceMax").keeping_on_cpu("Greater").keeping_on_cpu(op)
}

#[test]
fn branches_are_placed_alone_and_what_they_read_keeps_regions_apart() {
    for threshold in [-100.0, 100.0] {
        let placed = choice("", threshold).place(&EAGER);
        assert_eq!(placed.regions(), "cuda: A | cpu: e c test y | cuda: D");
        let branches = placed.plan.root.steps.iter().flat_map(|step| &step.blocks);
        let devices: Vec<Vec<_>> = branches.map(|it| it.regions.iter().map(|region| region.device).collect()).collect();
        assert_eq!(devices, [[Device::Cuda, Device::Cpu], [Device::Cpu, Device::Cuda]]);
    }
}

#[test]
fn cpu_ops_and_costs_reach_into_branches() {
    for placed in [choice("Add", 100.0).place(&EAGER), choice("", 100.0).place(&REALISTIC)] {
        let otherwise = placed.plan.root.steps.iter().find_map(|step| step.blocks.get(1)).unwrap();
        assert_eq!(otherwise.regions, [Region::default()]);
    }
}

#[test]
fn a_shared_constant_goes_with_each_use() {
    let placed = Case::new(&[4, 8], &[weights("w", &[4, 8])], nodes("A x w; b A w"), "b").place(&EAGER);
    assert_eq!((placed.regions().as_str(), placed.copies()), ("cuda: A | cpu: b", vec!["x", "A"]));
    assert_eq!((placed.plan.constants.len(), placed.explanation.weights_bytes), (1, 2 * 128));
}

#[test]
fn a_fan_out_crosses_once_and_only_with_the_result_that_is_read() {
    let text = r#"S,T = Split(x){"num_outputs": 2}; a S; b S; c S; U T; V U"#;
    let placed = Case::of(text, "a b c U V").place(&EAGER);
    assert_eq!((placed.regions().as_str(), placed.transfers()), ("cuda: S U V | cpu: a b c", vec!["S"]));
    assert_eq!(placed.copies(), ["x", "S", "U", "V"]);
}

#[test]
fn views_of_one_value_share_its_copy() {
    let text = r#"A x; flat = Flatten(A){"axis": 0}; b flat; c A; D flat; tall = Flatten(c){"axis": 2}; E tall; F c"#;
    assert_eq!(Case::of(text, "b D E F flat tall").place(&EAGER).transfers(), ["A", "c"]);
}

#[test]
fn patterns_match_in_table_order_and_are_placed_whole() {
    let case = |text| Case::new(&[4, 8], &[weights("w", &[8, 8]), weights("k", &[8])], nodes(text), "r");
    let chain = case("s = Add(x,k); a = Abs(s); r = Relu(a)");
    assert_eq!(chain.place(&REALISTIC).regions(), "cuda: s+a+r");
    assert_eq!(chain.place(&MockGpu { takes: |op, _| !op.is("Relu"), ..EAGER }).regions(), "cuda: s+a | cpu: r");
    let shared = case("m = MatMul(x,w); s = Add(m,k); a = Abs(s); r = Mul(a,x)");
    assert_eq!(shared.place(&REALISTIC).regions(), "cuda: m+s a+r");
}

#[test]
fn a_match_does_not_swallow_an_output() {
    let constants = [weights("w", &[2, 2, 3, 3]), weights("k", &[2, 1, 1])];
    let case =
        |outputs| Case::new(&[1, 2, 5, 5], &constants, nodes("c = Conv(x,w); s = Add(c,k); r = Relu(s)"), outputs);
    assert_eq!(case("r").place(&REALISTIC).regions(), "cuda: c+s+r");
    assert_eq!(case("s r").place(&REALISTIC).regions(), "cuda: c+s r");
}

fn island(rows: usize, width: usize, middle: &str) -> Case {
    Case::new(&[rows, width], &[weights("w", &[width, width])], nodes(&format!("a x; M = {middle}; b M")), "b")
}

#[test]
fn an_island_moves_to_the_gpu_only_if_that_pays() {
    let regions = |rows, width, middle| island(rows, width, middle).place(&REALISTIC).regions();
    let (stays, moves) = ("cpu: a M b", "cpu: a | cuda: M | cpu: b");
    assert_eq!(regions(1, 8, "Relu(a)"), stays);
    assert_eq!(regions(4096, 64, "Relu(a)"), stays);
    assert_eq!(regions(1, 128, "MatMul(a,w)"), stays);
    assert_eq!(regions(256, 128, "MatMul(a,w)"), moves);
}

#[test]
fn a_mebibyte_of_weights_always_pays_unless_cpu_ops_says_otherwise() {
    let slow = MockGpu { speeds: Speeds { launch_ns: u64::MAX, ..CUDA_SPEEDS }, ..REALISTIC };
    assert_eq!(island(1, 511, "MatMul(a,w)").place(&slow).regions(), "cpu: a M b");
    let large = island(1, 512, "MatMul(a,w)");
    assert_eq!(large.place(&slow).regions(), "cpu: a | cuda: M | cpu: b");
    assert_eq!(large.keeping_on_cpu("MatMul").place(&EAGER).regions(), "cpu: a M b");
}

#[test]
fn a_node_in_cpu_ops_is_not_fused_with_its_neighbours() {
    let constants = [weights("w", &[8, 8]), weights("k", &[8])];
    let case =
        || Case::new(&[4, 8], &constants, nodes("m = MatMul(x,w); s = Add(m,k); r = Relu(s); g = Gemm(r,w,k)"), "g");
    let gpu = MockGpu { takes: REALISTIC.takes, ..EAGER };
    assert_eq!(case().place(&gpu).regions(), "cuda: m+s+r g");
    assert_eq!(case().keeping_on_cpu("Add").place(&gpu).regions(), "cuda: m | cpu: s | cuda: r g");
    assert_eq!(case().keeping_on_cpu("MatMul").place(&gpu).regions(), "cpu: m | cuda: s+r g");
    assert_eq!(case().keeping_on_cpu("Gemm").place(&gpu).regions(), "cuda: m+s+r | cpu: g");
    let on_cpu = |case: Case| compile(&case.program, &case.options, &CpuTarget).unwrap();
    assert_eq!(on_cpu(case().keeping_on_cpu("Add")), on_cpu(case()));
}

#[test]
fn a_node_in_cpu_ops_is_not_merged_with_a_repeat_that_is_spelled_otherwise() {
    let case = Case::new(&[4, 8], &[weights("w", &[8, 8])], nodes("m = MatMul(x,w); g = Gemm(x,w)"), "m g");
    assert_eq!(case.keeping_on_cpu("Gemm").place(&REALISTIC).regions(), "cuda: m | cpu: g");
}

#[test]
fn arithmetic_for_launch_parameters_stays_on_the_host() {
    let zero = [constant("zero", "INT64", &[1], json!([0]))];
    let bound =
        |source| format!(r#"flat = Flatten({source}){{"axis": 0}}; at = ArgMax(flat){{"axis": 1, "keepdims": 0}}"#);
    let case = |source| Case::new(&[4, 8], &zero, nodes(&format!("A x; {}; y = Slice(A,zero,at)", bound(source))), "y");
    assert_eq!(case("x").place(&REALISTIC).regions(), "cpu: at | cuda: A y");
    let from_the_gpu = MockGpu { takes: REALISTIC.takes, ..EAGER };
    let placed = case("A").place(&from_the_gpu);
    assert_eq!((placed.regions().as_str(), placed.copies()), ("cuda: A at y", vec!["x", "at", "y"]));
}

#[test]
fn the_target_is_asked_about_shapes_and_never_given_text() {
    let wide =
        MockGpu { takes: |op, operands| op.domain.is_empty() && operands[0].unwrap().fact.rank() == Some(2), ..EAGER };
    let text = r#"A x; row = ReduceSum(A){"keepdims": 0}; B row; words = Cast(A){"to": 8}; C = Cast(words){"to": 1}"#;
    assert_eq!(Case::of(text, "B C").place(&wide).regions(), "cuda: A row | cpu: B words C");
}
