import factories
import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from bagshift import InputError
from bagshift.data.text_embeddings import read_report_embeddings
from bagshift.tasks.embeddings import Gallery


@pytest.fixture
def files(tmp_path):
    ids = factories.make_cohort(4).ids
    texts = ["HER2+  Tumour", "her2+ tumour", "HER2- tumour", "benign"]
    rows = [f"{case_id},{text}" for case_id, text in zip(ids, texts, strict=True)]
    (tmp_path / "reports.csv").write_text("\n".join(["case_id,report", *rows]))
    vectors = np.array([[1, 0, 0], [1, 0.1, 0], [0, 1, 0], [0, 0, 5]])
    np.savez(tmp_path / "vectors.npz", **dict(zip(ids, vectors, strict=True)))
    return ids, tmp_path / "reports.csv", tmp_path / "vectors.npz", None


def test_recall_accepts_an_equal_report_and_stays_within_the_hospital(files):
    reports, _ = read_report_embeddings(*files)
    gallery = Gallery(reports, factories.make_cohort(4, site=list("aaab")), "site")
    queries = np.array([[1, 0.1, 0], [0, 1, 0], [0.1, 0, 9]])
    hits, cosines = gallery.score_queries("s000", queries).T
    assert hits.tolist() == [1, 0, 1]
    assert cosines == pytest.approx(cosine_similarity(queries, [[1, 0, 0]])[:, 0])


def test_a_missing_report_is_named_without_quoting_any(files):
    with pytest.raises(InputError, match="no report for 'extra'") as error:
        read_report_embeddings([*files[0], "extra"], *files[1:])
    assert "tumour" not in str(error.value).lower()
