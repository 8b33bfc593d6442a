import json
import pickle

import numpy as np
import pandas as pd
import pytest

from bagshift.core.errors import InputError, raise_problems
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.data.header_scan import scan_headers
from bagshift.data.inspection import inspect_cohort
from bagshift.data.loading import load_cohort
from bagshift.data.tables.labels import find_unknown_labels, map_labels_to_indices, resolve_classes


def make_cohort(labels, **options):
    bags = [Bag(slide_id, np.ones((3, 2)), names=["x.jpg", "y.jpg", "z.jpg"]) for slide_id in "abc"]
    return Cohort.of(bags, labels, **options)


def resolve_label_indices(cohort, model_classes=None, n_classes=None):
    classes = resolve_classes(cohort.label_values(), cohort.classes, model_classes, n_classes)
    labels = list(cohort.table.get("label", []))
    raise_problems(find_unknown_labels(cohort.ids[: len(labels)], labels, classes))
    return classes, [map_labels_to_indices(labels, classes)[label] for label in labels]


@pytest.mark.parametrize(
    ("labels", "declared", "model", "classes", "indices"),
    [
        (["b", "a", "B"], ["b", "a"], {}, ("b", "a"), [0, 1, 0]),
        (["b", "a", "b"], None, {"model_classes": ["B", "A"]}, ("B", "A"), [0, 1, 0]),
        ([0, 3.0, "1.0"], None, {}, ("0", "1", "2", "3"), [0, 3, 1]),
        ([0, 0, 1], None, {"n_classes": 3}, ("0", "1", "2"), [0, 0, 1]),
        ([0, 0, 0], None, {}, ("0", "1"), [0, 0, 0]),
        ([1, 0, 1], ["LUAD", "LSCC"], {}, ("LUAD", "LSCC"), [1, 0, 1]),
        ([1, 2, 2], [2, 1], {}, ("2", "1"), [1, 0, 0]),
    ],
)
def test_labels_map_to_model_output_indices(labels, declared, model, classes, indices):
    assert resolve_label_indices(make_cohort(labels, classes=declared), **model) == (
        classes,
        indices,
    )


@pytest.mark.parametrize(
    ("labels", "declared", "model", "message"),
    [
        ("aba", None, {"n_classes": 2}, "Give classes="),
        ("aba", ["a", "b"], {"model_classes": ["b", "a"]}, "trained with"),
        ("aba", ["a", "b"], {"n_classes": 3}, "model predicts 3"),
        ("abc", None, {"model_classes": ["a", "b"]}, "label 'c'"),
        ([1, 2, 1], None, {"n_classes": 2}, "label '2'"),
        ([0, 1, 2], None, {"model_classes": ["1", "2", "3"]}, "label '0'"),
        ([0, 1, 2019], None, {}, "limit"),
    ],
)
def test_a_class_order_is_never_guessed(labels, declared, model, message):
    with pytest.raises(InputError, match=message):
        resolve_label_indices(make_cohort(labels, classes=declared), **model)


def test_an_unlabelled_cohort_takes_its_classes_from_the_model():
    assert resolve_label_indices(make_cohort(None), n_classes=3)[0] == ("0", "1", "2")


def test_labels_follow_their_bags_through_sorting_subsets_and_pickling():
    bags = [Bag(slide_id, [[value]]) for value, slide_id in enumerate("cab")]
    cohort = pickle.loads(pickle.dumps(Cohort.of(bags, np.arange(3)).subset(["c", "a"])))
    assert cohort.ids == ["a", "c"]
    assert [bag.features.item() for bag in cohort] == resolve_label_indices(cohort)[1] == [1, 0]
    with pytest.raises(InputError, match="no slide 'b'"):
        cohort["b"]


def test_labels_are_indexed_by_slide_id():
    bags = [Bag(slide_id, [[0]]) for slide_id in "cab"]
    assert Cohort.of(bags, ["x", "y", "z"]).labels.to_dict() == {"a": "y", "b": "z", "c": "x"}
    values = Cohort.of(bags, [0.5, 1.5, 2.5], task="regression").labels
    assert values.to_dict() == {"a": 1.5, "b": 2.5, "c": 0.5}
    assert Cohort.of(bags).labels is None


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda cohort: [True, True, False],
        lambda cohort: np.array([True, True, False]),
        lambda cohort: cohort.table["label"] == "x",
        lambda cohort: (cohort.table["label"] == "x")[::-1],
        lambda cohort: cohort.labels == "x",
        lambda cohort: (cohort.labels == "x")[::-1],
    ],
    ids=["list", "array", "column", "reversed_column", "labels", "reversed_labels"],
)
def test_subset_accepts_a_boolean_mask(make_mask):
    cohort = make_cohort("xxy")
    subset = cohort.subset(make_mask(cohort))
    assert subset.labels.to_dict() == {"a": "x", "b": "x"}
    assert [bag.id for bag in subset] == ["a", "b"]


def test_subset_rejects_a_mask_of_other_slides():
    with pytest.raises(InputError, match="2 values, for 3 slides"):
        make_cohort("xxy").subset([True, False])
    with pytest.raises(InputError, match="no slide 'q'"):
        make_cohort("xxy").subset(pd.Series(True, index=list("abq")))


@pytest.mark.parametrize(
    "text",
    [
        "case_id,image,evidence\na,z.jpg,Positive\na,x.jpg,no\n",
        "case_id,image,evidence\na,\uff5a.jpg,1\na,x.jpg,0\n",
        "slide_id,row,evidence\na,2,1\na,0,0.0\na,1,\n",
    ],
)
def test_evidence_is_matched_by_name_or_row(write_table, text):
    original = make_cohort(None)
    labelled = original.with_evidence(write_table(text))
    assert labelled.subset(["a"])["a"].evidence.tolist() == [0, -1, 1]
    assert labelled["b"].evidence.tolist() == [-1, -1, -1]
    assert original["a"].evidence is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case_id,image,evidence\na,w.jpg,1\n", "'w.jpg' in slide 'a'"),
        ("case_id,row,evidence\na,3,1\n", "rows 0 to 2"),
        ("case_id,row,evidence\na,0,1\na,0,0\n", "other evidence"),
        ("case_id,row,evidence\na,0,maybe\n", "line 2"),
        ("case_id,row,evidence\nq,0,1\n", "none of the cohort"),
    ],
)
def test_invalid_evidence_is_rejected(write_table, text, message):
    with pytest.raises(InputError, match=message):
        make_cohort(None).with_evidence(write_table(text))["a"]


def test_header_scan_and_inspection_describe_valid_files(write_h5, write_table):
    write_h5("features/a.h5", features=np.ones((2, 4)), coords=[[0, 0], [0, 256]])
    directory = write_h5("features/b.h5", features=np.ones((6, 4))).parent
    assert scan_headers(load_cohort(directory)).to_numpy().tolist() == [
        ["a", 2, 4, True],
        ["b", 6, 4, False],
    ]
    inspection = inspect_cohort(directory, write_table("slide_id,grade\na,10\nb,2\n"))
    metadata = dict(inspection.facts)
    assert inspection.problems == []
    assert metadata["Labels"] == "2: 1, 10: 1"
    assert metadata["Patches"] == "min 2, median 4, max 6"
    assert metadata["Step"].startswith("256 px, inferred")


def test_header_scan_and_inspection_list_every_invalid_file(write_h5, write_table, empty_files):
    for slide_id, shape in {"a": (2, 4), "b": (2, 4), "wide": (2, 5), "empty": (0, 4)}.items():
        write_h5(f"features/{slide_id}.h5", features=np.ones(shape))
    write_h5("features/nan.h5", features=np.full((2, 4), np.nan))
    directory = empty_files("cut")
    with pytest.raises(InputError, match=r"(?s)3 problems.*cut\.h5.*empty\.h5.*5 in 'wide'"):
        scan_headers(load_cohort(directory))
    problems = inspect_cohort(directory, write_table("x,y\n1,2\n")).problems
    assert len(problems) == 5
    assert "id_column=" in problems[0]
    assert any("NaN" in problem for problem in problems)


def test_a_series_is_matched_by_id_even_where_its_ids_are_numbers():
    bags = [Bag(name, np.ones((1, 2))) for name in ("1", "10", "2")]
    labels = pd.Series(["a", "b", "c"], index=[1, 2, 10])
    assert Cohort.of(bags, labels).table["label"].tolist() == ["a", "c", "b"]
    with pytest.raises(InputError, match="Key them by id"):
        Cohort.of(bags, labels.set_axis([5, 6, 7]))
    with pytest.raises(InputError, match="ids or positions"):
        Cohort.of([Bag(name, np.ones((1, 2))) for name in "10"], pd.Series(["a", "b"]))


def test_inspection_checks_annotations_against_patches(write_h5, write_table, tmp_path):
    directory = write_h5(
        "features/a.h5", features=np.ones((2, 4)), coords=[[0, 0], [0, 256]]
    ).parent

    def inspect_annotation(corner=0, **options):
        ring = (np.array([[0, 0], [99, 0], [99, 99], [0, 0]]) + corner).tolist()
        geometry = {"type": "Polygon", "coordinates": [ring]}
        annotation = {"type": "Feature", "geometry": geometry, "properties": {"name": "Nest"}}
        write_table(json.dumps([annotation]), "a.geojson")
        return "".join(inspect_cohort(directory, annotations=tmp_path, **options).problems)

    assert "is named after" in inspect_cohort(directory, annotations=tmp_path).problems[0]
    assert "unknown meaning: 'Nest'" in inspect_annotation()
    assert "touch no patch" in inspect_annotation(9000, groups={"tumour": ["Nest"]})
    assert not inspect_annotation(groups={"tumour": ["Nest"]})
