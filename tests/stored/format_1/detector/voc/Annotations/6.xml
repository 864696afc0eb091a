<annotation><size><width>32</width><height>32</height></size><object><name>red</name><bndbox><xmin>13</xmin><ymin>14</ymin><xmax>27</xmax><ymax>25</ymax></bndbox></object></annotation>
